import hashlib
from pathlib import Path

import timm

from linf_plugins import certify
from linf_plugins.data import Source, eval_batches


def test_the_shipped_weights_certify_and_never_change():
    model = timm.create_model("linf_dist_tiny.e01_fmnist", pretrained=True).eval()
    images, labels = next(eval_batches(Source().for_evaluation(None), model.pretrained_cfg, 2000))
    assert certify(model, images, labels, 0.1).certified.float().mean() >= 0.75
    assert hashlib.sha256(Path(model.pretrained_cfg["file"]).read_bytes()).hexdigest().startswith("b1256eda122a2ed8")
