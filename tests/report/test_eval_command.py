from pathlib import Path

from helpers import linf

import linf_plugins
from linf_plugins.runs import read_json


def test_several_radii_give_what_each_gives_alone(distance_run):
    both = linf_plugins.evaluate(distance_run, eps=[0.05, "51/255"], attacks="pgd")
    alone = [linf_plugins.evaluate(distance_run, eps=eps, attacks="pgd") for eps in (0.05, 0.2)]
    figures = [[(row["eps"], row["pgd"], row["certified"]) for row in rows] for rows in (both, alone)]
    assert figures[0] == figures[1]
    assert both[0]["certified"] > both[1]["certified"]
    assert isinstance(linf_plugins.evaluate(distance_run, eps=[0.1], attacks="none"), list)


def test_radii_may_stand_before_the_model(distance_run):
    assert linf("eval --eps 0.05 8/255", distance_run, "--attacks none --json out.json --per-image out.csv") == 0
    assert [row["eps"] for row in read_json(Path("out.json"))["rows"]] == [0.05, 8 / 255]
    assert len(Path("out.csv").read_text().splitlines()) == 1 + 2 * 45
