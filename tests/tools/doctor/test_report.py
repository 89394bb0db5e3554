"""Parts that the doctor and the profiler share."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from outpace.tools.profile.frames import is_own
from outpace.tools.report.outputs import Output
from outpace_worker.checks import hot_spots


def test_a_report_is_written_through_a_link_to_a_file_that_is_not_there_yet():
    Path("link.html").symlink_to("target.html")
    output = Output("link.html", "--html", "doctor.html")
    assert not Path("target.html").exists()
    output.write("the page")
    assert Path("link.html").is_symlink()
    assert Path("target.html").read_text() == "the page"


@pytest.mark.parametrize(
    ("file", "is_the_users"),
    [
        ("/usr/lib/python3.9/random.py", False),
        ("/usr/lib64/python3.9/random.py", False),
        ("/usr/lib64/python3.9/site-packages/other.py", False),
        (r"C:\Python311\Lib\random.py", False),
        ("/home/me/Lib/env.py", True),
        ("/home/me/lib/env.py", True),
    ],
)
def test_a_files_path_says_whether_it_is_the_users(file, is_the_users):
    assert is_own("module", file) == is_the_users


def test_a_look_between_two_lines_counts_for_the_function():
    code = sys._getframe().f_code
    profiled = SimpleNamespace(f_code=hot_spots.profiled.__code__)
    tally = hot_spots._Tally()
    tally.add(SimpleNamespace(f_code=code, f_lineno=None, f_back=profiled), 1.0)
    (spot,) = tally.summary()["functions"]
    assert (spot["function"], spot["line"]) == (code.co_name, code.co_firstlineno)
