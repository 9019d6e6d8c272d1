import hashlib
from pathlib import Path

import pytest
import timm

from linf_plugins import certify
from linf_plugins.data import Source, eval_batches
from linf_plugins.models import TAG_RADII

SHIPPED = {
    "linf_dist_tiny.e01_fmnist": (0.75, "b1256eda122a2ed8"),
    "linf_dist_mini.e01_fmnist_cpu": (0.77, "65eee433625f986a"),
}


@pytest.mark.parametrize("name", SHIPPED)
def test_the_shipped_weights_certify_and_never_change(name):
    least, digest = SHIPPED[name]
    model = timm.create_model(name, pretrained=True).eval()
    config = model.pretrained_cfg
    images, labels = next(eval_batches(Source().for_evaluation(None), config, 2000))
    assert certify(model, images, labels, TAG_RADII[config["tag"]]).certified.float().mean() >= least
    assert hashlib.sha256(Path(config["file"]).read_bytes()).hexdigest().startswith(digest)
