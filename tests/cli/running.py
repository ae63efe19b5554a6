"""Run a command in this process."""

from hf_quant_cache.cli import main


def output_of(capsys, *arguments):
    capsys.readouterr()
    assert main([str(argument) for argument in arguments]) == 0
    return capsys.readouterr().out


def error_of(capsys, *arguments):
    """The single line of a command that stops before it loads a model."""
    capsys.readouterr()
    assert main([str(argument) for argument in arguments]) == 1
    [line] = capsys.readouterr().err.splitlines()
    return line
