"""Methods with local weights or with several models."""

import numpy as np
import pytest
import torch
from support.datasets import make_blobs

from seasonfl import Experiment, InputError, Method, run, tensors
from seasonfl.methods import Concept


def make_conflicting_label_settings():
    """Generate two clients. The labels of client "odd" are shifted by one class."""
    x, y = make_blobs(800, 1)
    x_test, y_test = make_blobs(200, 2)
    odd = np.arange(1000) // 4 % 2
    labels = (np.concatenate([y, y_test]) + odd) % 4
    source = tensors(np.concatenate([x, x_test]), labels, client=np.where(odd, "odd", "even"))
    return {"data.source": source, "model.name": "mlp", "phases": [{"name": "All", "rounds": 8}]}


class LocalHead(Method):
    def is_local(self, name):
        return name.startswith("5.")


class TwoHeads(Method):
    def survey(self, arrival):
        first_row = arrival.x[arrival.y == 0][0]
        return {"odd": (first_row - torch.tensor(make_blobs(1, 0)[0]) / 255).abs().mean() > 0.28}

    def assign(self, server, reports):
        while len(server.models) < 2:
            server.add_model({name: server.weights[name] for name in ("5.weight", "5.bias")})
        server.concepts |= {
            client: Concept(int(report["odd"])) for client, report in reports.items()
        }


@pytest.mark.parametrize("method", [LocalHead, TwoHeads])
def test_clients_are_scored_and_saved_with_personalized_models(tmp_path, in_process, method):
    arms = {"shared": {}, "personalized": {"method.name": method}}
    results = run(
        Experiment(**make_conflicting_label_settings(), arms=arms), tmp_path, report=False
    )
    shared, personalized = (results[name]["runs"][0] for name in arms)
    assert shared["accuracy"][-1] < 60 and personalized["accuracy"][-1] > 95
    head_bytes = 4 * (64 * 4 + 4)
    report_bytes = 2
    assert shared["bytes_sent"] - personalized["bytes_sent"] == (
        8 * 2 * head_bytes if method is LocalHead else -report_bytes
    )

    x = make_blobs(4, 3)[0]
    model = results.model("personalized")
    assert model.predict(x, client="even") == list("0123")
    assert model.predict(x, client="odd") == list("1230")
    with pytest.raises(InputError, match="client='even'"):
        model.predict(x)
