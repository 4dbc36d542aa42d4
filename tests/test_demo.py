import re
import subprocess
import sys

import pytest

from fastsgd.__main__ import main

RESULT = re.compile(r"^  (\S.*?) +(\d+) +(\d+\.\d+) +(\S+e[+-]\d+)(  not there yet)?$", re.M)


def test_demo_fits_the_houses_and_races(capsys):
    main(n_rows=20_000)
    printed = capsys.readouterr().out

    lines = re.findall(r"price = (\S+) \* size \+ (\S+)", printed)
    assert len(lines) == 2
    for slope, intercept in lines:
        assert float(slope) == pytest.approx(48.19930529470915, rel=1e-6)
        assert float(intercept) == pytest.approx(64553.683289662775, rel=1e-6)
    assert "Stat2Data" in printed

    race = {
        re.split("[ ,]", name)[0]: (float(excess), bool(short))
        for name, _, _, excess, short in RESULT.findall(printed)
    }
    assert list(race) == ["per-sample", "minibatch", "parallel", "automatic", "full-batch"]
    for name, (excess, short) in race.items():
        assert excess >= 1e-3 if short else excess <= 1e-3
        assert not short or name == "full-batch"

    seconds = {name: float(time) for name, _, time, _, _ in RESULT.findall(printed)}
    leads = dict(re.findall(r"^  (\S.*?) +(?:over )?(\d+\.\d) times$", printed, re.M))
    assert list(leads) == list(seconds)[:-1]
    for name, lead in leads.items():
        assert seconds["full-batch"] / float(lead) == pytest.approx(seconds[name], 0.2, 1e-3)


def test_demo_refuses_unknown_arguments():
    run = subprocess.run(
        [sys.executable, "-m", "fastsgd", "--fast"], capture_output=True, text=True
    )
    assert run.returncode == 2
    assert "usage: python -m fastsgd" in run.stderr
