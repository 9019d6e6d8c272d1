import html
from pathlib import Path

from helpers import linf, write_folders

import linf_plugins
from linf_plugins import extend
from linf_plugins.evaluation import ATTACKS


def test_names_of_classes_and_runs_stay_text():
    classes = ("<script>alert(1)", "a&b")
    experiment = "<img src=x onerror=alert(1)>$\\bad{$"
    data = write_folders(Path("data"), classes, count=20)
    assert linf("train --epochs 1 --model-kwargs width=8 -j 0 --data-dir", data, "--experiment", Path(experiment)) == 0
    page = Path("runs", experiment, "report.html").read_text()
    assert "<script" not in page
    assert "<img src=x" not in page
    assert "http" not in page.replace("http-equiv", "")
    assert all(name in html.unescape(page) for name in (*classes, experiment, "linf train --epochs 1"))
    assert page.count("data:image/svg+xml") == 2


def test_the_page_and_a_baseline_attack_nothing_again(seed_runs):
    attacked = []

    def counting(model, images, labels, eps):
        attacked.append(len(images))
        return images

    extend.register_attack("counting", counting)
    try:
        for run in seed_runs[:2]:
            linf_plugins.evaluate(run, attacks=["counting"])
        by_evaluate = attacked.copy()
        attacked.clear()
        linf_plugins.compare(seed_runs[:2], attacks=["counting"], baseline=seed_runs[0])
    finally:
        del ATTACKS["counting"]
    assert sum(by_evaluate) > 0
    assert attacked == by_evaluate
