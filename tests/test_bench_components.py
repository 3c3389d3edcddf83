import pytest

from bench import components


@pytest.mark.parametrize("name", components.COMPONENTS)
def test_every_switch_names_something_in_the_solvers(name):
    holder, switch, off = components.COMPONENTS[name]
    assert getattr(holder, switch) != off


def test_only_components_that_change_a_fit_are_printed(capsys):
    components.main(["plain-newton", "dual-ascent", "--fits", "small"])
    _, *rows = capsys.readouterr().out.splitlines()
    assert [row.split()[:2] for row in rows] == [["plain-newton", "small"]]
