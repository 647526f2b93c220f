"""`--help`: it is there for everything, in the user's words, with examples that are valid."""

import itertools
import re
import shlex

import click
import pytest

from hostcall_client.cli import app

# The help of the other two is another program's.
EVERY = {name: app.get_command(None, name) for name in app.list_commands(None)}
COMMANDS = {name: each for name, each in EVERY.items() if name not in ("nvcc", "serve")}
EVERY_HELP = pytest.mark.parametrize("command", [app, *COMMANDS.values()], ids=lambda c: c.name)


def help_of(command):
    return command.get_help(click.Context(command, terminal_width=78))


@EVERY_HELP
def test_every_option_has_a_sentence_of_help(command):
    for option in command.params:
        if isinstance(option, click.Option):
            assert re.fullmatch(r"(\S+ ){3,}\S+\.", option.help or ""), option.name


@EVERY_HELP
def test_every_command_has_examples_that_it_accepts(command):
    [examples] = re.findall(r"^  Examples?:\n((?:    .*\n)+)", help_of(command), re.MULTILINE)
    calls = [shlex.split(call) for call in re.findall(r"hostcall ([^#&)\n]+)", examples)]
    assert command is app or command.name in [name for name, *_ in calls]
    for name, *arguments in calls:
        EVERY[name].make_context(name, arguments)  # which parses, and runs nothing


@EVERY_HELP
def test_help_has_none_of_the_words_that_the_glossary_lacks(command):
    assert not re.findall(r"\b(?:served|books|coverage|attachments?)\b", help_of(command))


def sections_of(command):
    """By title, the first word of each row."""
    found = re.findall(r"^(\w.*):\n((?:  .*\n?)+)", help_of(command), re.MULTILINE)
    return {title: re.findall(r"^  ([^\s,]+)", rows, re.MULTILINE) for title, rows in found}


def test_every_command_is_in_one_section_and_diagnosis_is_first():
    sections = [names for title, names in sections_of(app).items() if title != "Options"]
    assert sections[0][:2] == ["run", "why"] and len(sections) > 1
    assert sorted(itertools.chain(*sections)) == sorted(EVERY)


def test_every_option_of_run_is_in_one_section_and_diagnosis_is_first():
    sections = [*sections_of(EVERY["run"]).values()]
    options = [each.opts[0] for each in EVERY["run"].params if isinstance(each, click.Option)]
    assert sections[0][:2] == ["--exact", "--hang"] and len(sections) > 1
    assert sorted(itertools.chain(*sections)) == sorted([*options, "--help"])


def test_no_summary_is_cut_short_in_the_list_of_commands():
    assert "..." not in help_of(app).partition("Options:")[2]
