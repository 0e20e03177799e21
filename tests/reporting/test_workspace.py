import json
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.reporting.offline_wandb import private_wandb
from trl_grpo_guard.report.workspace import build_workspace, describe, save_workspace

_OFFLINE = """
import sys

def refuse(event, args):
    if event in ("socket.connect", "socket.getaddrinfo") or event == "subprocess.Popen" and "wandb" in str(args[0]):
        print("ATTEMPT", event, args)
        raise OSError(event)

sys.addaudithook(refuse)
from trl_grpo_guard.report.workspace import build_workspace, describe
print(describe(build_workspace("team", "desk")))
"""


class GraphQL(BaseHTTPRequestHandler):
    """Stands in for the W&B server, which cannot run here: it knows one user and accepts views."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = json.loads(body) if self.path == "/graphql" else {"query": ""}
        reply = {"data": {"viewer": {"id": "1", "entity": "someone", "username": "someone", "email": ""}}}
        if "upsertView" in request["query"]:
            view = request["variables"]
            self.server.views.append(view)
            reply = {"data": {"upsertView": {"view": {"id": "1", "name": view["name"]}, "inserted": True}}}
            if view["projectName"] == "missing":
                reply = {"errors": [{"message": "project not found"}]}
        content = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), GraphQL) as server:
        server.views, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with private_wandb(tmp_path, WANDB_BASE_URL=server.url, WANDB_MODE="online"):
            yield server
        server.shutdown()


def test_it_is_built_and_described_with_no_network_in_the_order_of_the_four_questions():
    described = subprocess.check_output([sys.executable, "-c", _OFFLINE], text=True)
    assert described.startswith('Workspace "GRPO guard" for team/desk') and "ATTEMPT" not in described
    names = re.findall(r"^(\d\. \w+)", described, re.M)
    causes = [f"3. {name}" for name in ("If", "Path", "Signal", "Tokens", "Sampler", "Updates")]
    assert names == ["1. Is", "2. What", *causes, "4. Which"]
    assert "  Reward: train/guard/reward/dataset, train/guard/reward/fresh, train/reward, eval/reward\n" in described


def test_saving_sends_every_panel_under_the_default_entity(server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    workspace = build_workspace(None, "desk")
    assert save_workspace(workspace).startswith(f"{server.url}/someone/desk?nw=")
    [view] = server.views
    sections = json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]
    assert sum(len(section["panels"]) for section in sections) == describe(workspace).count("\n  ")
    with pytest.raises(ValueError, match=r"'missing'.*project not found"):
        save_workspace(build_workspace("team", "missing"))


def test_saving_with_no_login_says_what_to_do(server):
    with pytest.raises(ValueError, match="wandb login"):
        save_workspace(build_workspace("team", "desk"))
    assert server.views == []


@pytest.mark.parametrize("project", ["", "team/desk"])
def test_a_bad_project_name_is_refused(project):
    with pytest.raises(ValueError, match="cannot name a W&B project"):
        build_workspace(None, project)
