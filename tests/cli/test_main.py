import importlib

import pytest

from pyllama import __version__
from pyllama.cli.main import COMMANDS, main


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"pyllama {__version__}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_listed_command_has_help(capsys, command):
    assert main([]) == 0
    assert f"  {command} " in capsys.readouterr().out
    with pytest.raises(SystemExit) as caught:
        main([command, "--help"])
    assert caught.value.code == 0 and f"pyllama {command}" in capsys.readouterr().out


def test_a_misspelt_command(capsys):
    assert main(["sevre"]) == 1
    assert capsys.readouterr().err == "pyllama: 'sevre' is not a command; did you mean serve?\n"


@pytest.mark.parametrize(
    ("error", "status", "said"), [(KeyboardInterrupt(), 130, ""), (OSError("disk full"), 1, "pyllama: disk full\n")]
)
def test_failures_leave_no_traceback(capsys, monkeypatch, error, status, said):
    def fail(argv):
        raise error

    monkeypatch.setattr(importlib.import_module("pyllama.cli.convert"), "main", fail)
    assert main(["convert"]) == status
    assert capsys.readouterr().err == said
