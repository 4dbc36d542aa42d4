"""Life in real processes: caches, threads, fork and Ctrl-C."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal
from support import output_of, plain_table, run_python, start_python

import fastsgd

# Prints the weight after one step, and whether anything was compiled.
ONE_STEP = """
    import sys
    import numpy as np
    from numba.core import event
    from fastsgd.kernels import sgd_epoch
    coef = np.zeros(1)
    with event.install_recorder("numba:run_pass") as recorder:
        sgd_epoch(np.ones((1, 1), *sys.argv[1:]), [1], coef, np.zeros(1), [0], 0.5)
    assert "sklearn" not in sys.modules
    print(coef[0], bool(recorder.buffer))
"""
# The same of a kernel that compiles far sooner. The argument is the type of the indices.
ONE_SCAN = """
    import sys
    import numpy as np
    from numba.core import event
    from fastsgd._jit.matrices import _scan_indices
    with event.install_recorder("numba:run_pass") as recorder:
        faults = _scan_indices(*np.array([[1, 0], [0, 2]], *sys.argv[1:]), 2)
    print(faults == (False, True), bool(recorder.buffer))
"""
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


@pytest.fixture
def installed(tmp_path):
    """A copy of the package without a cache, which a child started in tmp_path imports."""
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(fastsgd.__file__).parent, tmp_path / "fastsgd", ignore=ignore)


def test_a_second_process_compiles_nothing_unless_a_callee_has_changed(installed, tmp_path):
    options = {"cwd": tmp_path, "NUMBA_CACHE_DIR": tmp_path / "cache"}
    assert run_python(ONE_STEP, **options) == "0.5 True"
    assert run_python(ONE_STEP, **options) == "0.5 False"
    formulas = installed / "_jit" / "formulas.py"
    formulas.write_text(formulas.read_text().replace("= 1 / (1 + width)", "= 3 / (1 + width)"))
    assert run_python(ONE_STEP, **options) == "1.5 True"


def test_damaged_cache_files_are_replaced(tmp_path):
    run_python(ONE_SCAN, NUMBA_CACHE_DIR=tmp_path)
    for pattern, kept_bytes in ("*.nbi", 0), ("*.nbc", 1000):
        for path in tmp_path.rglob(pattern):
            os.truncate(path, kept_bytes)
        assert run_python(ONE_SCAN, NUMBA_CACHE_DIR=tmp_path) == "True True"
        assert run_python(ONE_SCAN, NUMBA_CACHE_DIR=tmp_path) == "True False"


def test_no_writable_cache(installed, tmp_path):
    # A file in a folder's place stops even the superuser, whom permissions would not.
    for package in installed.rglob("__init__.py"):
        (blocked := package.with_name("__pycache__")).touch()
    folders = dict.fromkeys(["NUMBA_CACHE_DIR", "HOME", "XDG_CACHE_HOME"], blocked)
    assert run_python(ONE_SCAN, cwd=tmp_path, **folders) == "True True"
    assert not list(tmp_path.rglob("*.nbi"))


def test_eight_processes_at_once_on_a_cold_cache(tmp_path):
    children = [start_python(ONE_SCAN, t, NUMBA_CACHE_DIR=tmp_path) for t in ["i4", "i8"] * 4]
    assert [output_of(child).split()[0] for child in children] == ["True"] * 8
    assert run_python(ONE_SCAN, "i4", NUMBA_CACHE_DIR=tmp_path) == "True False"


@pytest.mark.parametrize("options", [{}, {"eta0": 0.01, "tol": None, "max_iter": 2}])
def test_threaded_fits_from_several_python_threads(options):
    X, y = plain_table(150_000, 8)

    def fit(seed):
        return fastsgd.SGDRegressor(**options, n_jobs=2, random_state=seed).fit(X, y).coef_

    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(fit, range(4))), list(map(fit, range(4))))


@posix_only
def test_threads_work_after_fork():
    code = """
        import os, signal
        import numpy as np
        from fastsgd.kernels import parallel_epoch

        def epoch():
            given = np.eye(8), np.ones(8), np.zeros(8), np.zeros(1), np.arange(8)
            return parallel_epoch(*given, 0.1, 1, 2)

        expected = epoch()
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(epoch() != expected)
        print(os.wait()[1])
    """
    assert run_python(code) == "0"


@posix_only
def test_ctrl_c_stops_a_fit_and_leaves_the_last_model():
    code = """
        import signal, threading
        import numpy as np
        from fastsgd import SGDRegressor

        signal.signal(signal.SIGINT, signal.default_int_handler)
        X = np.random.default_rng(0).normal(size=(200_000, 8))
        for rate in ("auto", "constant"):
            model = SGDRegressor(learning_rate=rate, tol=None, max_iter=2, n_jobs=2)
            coef = model.fit(X, X[:, 0]).coef_
            try:
                threading.Timer(0.2, print, ["fitting"], {"flush": True}).start()
                model.set_params(max_iter=10**9).fit(X[:, :7], X[:, 1])
            except KeyboardInterrupt:
                print(model.coef_ is coef and model.n_features_in_, flush=True)
    """
    with start_python(code) as child:
        for _ in range(2):
            assert child.stdout.readline() == "fitting\n"
            child.send_signal(signal.SIGINT)
            assert child.stdout.readline() == "8\n"
    assert child.returncode == 0


def test_threads_work_after_the_main_thread_has_ended():
    code = """
        import threading
        from fastsgd._jit.threads import map_in_threads

        def late():
            threading.main_thread().join()
            print(map_in_threads(abs, [-1, -2, -3]))

        threading.Thread(target=late).start()
    """
    assert run_python(code) == "[1, 2, 3]"


SHUFFLE = "from fastsgd.kernels import shuffled_order; print(shuffled_order(10**6).max())"


def test_import_from_a_zip_file(installed, tmp_path):
    archive = shutil.make_archive(tmp_path / "zipped", "zip", tmp_path, "fastsgd")
    code = f"import sys; sys.path.insert(0, {archive!r}); {SHUFFLE}"
    code += "; print('zipped' in sys.modules['fastsgd'].__file__)"
    assert run_python(code, XDG_CACHE_HOME=tmp_path).split() == ["999999", "True"]


def test_two_processors_that_share_a_cache_get_two_names(tmp_path):
    for features in ("+sse2", "+sse2,+sse3"):
        host = f"import numba.core.codegen as c; c.get_host_cpu_features = lambda: {features!r}"
        run_python(f"{host}; {SHUFFLE}", NUMBA_CACHE_DIR=tmp_path)
    assert len(list(tmp_path.rglob("*.nbi"))) == 2


def test_disabled_jit_is_named():
    code = f"try: {SHUFFLE}\nexcept RuntimeError as error: print(error)"
    assert "NUMBA_DISABLE_JIT" in run_python(code, NUMBA_DISABLE_JIT="1")
