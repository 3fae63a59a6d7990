"""A router's list, as sglang-router spells it, with workers that cannot join. tests/sglang runs the real router."""

import json

import pytest

import qrefit
from tests import refit
from tests.http_engine import Handler, serving


class Listing(Handler):
    def answer(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(404, "")

    def do_GET(self):
        self.answer(200, json.dumps({"workers": [{"url": url, "is_healthy": True} for url in self.server.engine]}))


def test_a_new_worker_that_cannot_join_does_not_keep_the_others_from_their_weights():
    with serving(refit.engine()) as dead:
        pass
    with serving(refit.engine()) as good, serving([f"{good.url}@0", f"{good.url}@1"], handler=Listing) as router:
        with qrefit.connect(router.url) as link:
            router.engine.append(dead.url)
            with pytest.warns(UserWarning, match=f"{dead.url} is not refitted"):
                assert len(link.sync(refit.weights(1)).bytes_by_rank) == 1
            assert refit.serves(good.engine, 1)
            router.engine[:] = [dead.url]
            with pytest.warns(UserWarning), pytest.raises(qrefit.SyncError, match="None of the workers"):
                link.sync(refit.weights(0))
        with pytest.raises(qrefit.SyncError, match="cannot be reached"):
            qrefit.connect(router.url)
        router.engine.clear()
        with pytest.raises(qrefit.SyncError, match="has no worker"):
            qrefit.connect(router.url)
