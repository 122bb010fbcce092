"""The server's queue, caches, access rules and life as a process."""

import contextlib
import json
import logging
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from starlette.datastructures import Headers
from support.serving import PATIENCE, Dictated, serve_command, serving, user, wait_until

from hybridload import HybridLoadError
from hybridload.server import app
from hybridload.server.access import Access
from hybridload.server.connections import LARGEST_BODY

CHAT = "/v1/chat/completions"
ELSEWHERE = "192.0.2.1"  # an address for documentation, which no test listens on or connects to
PAGE = "http://localhost:3000"


@pytest.fixture
def backend(tiny):
    return Dictated(tiny().folder)


@pytest.fixture(scope="module")
def command(tiny):
    with serve_command(tiny().gguf, "--api-key=secret", "--context=200", key="secret") as endpoint:
        yield endpoint


def test_the_command_takes_loading_flags_and_names_the_model_after_its_file(command):
    (card,) = command.client.models.list()
    assert (card.id, card.max_model_len) == ("model", 200)


def test_sixteen_clients_at_once_get_the_answers_that_they_get_alone(command):
    def answer(number):
        request = {"temperature": 0, "max_tokens": 30, "extra_body": {"ignore_eos": True}}
        if number % 2:
            chunks = command.chat(f"{number} and {number**3}", stream=True, **request)
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        return command.chat(f"{number} and {number**3}", **request).choices[0].message.content

    alone = list(map(answer, range(16)))
    with ThreadPoolExecutor(16) as clients:
        assert list(clients.map(answer, range(16))) == alone
    assert len(set(alone)) > 8


def test_two_clients_that_take_turns_keep_their_caches(command):
    system = {"role": "system", "content": "Both of them begin with this rather long instruction."}
    chats = [[system, *user("The first one asks this")], [system, *user("Another has a question")]]
    lengths = [0, 0]
    for _ in range(3):
        for client, messages in enumerate(chats):
            usage = command.chat(messages, max_tokens=4).usage
            assert usage.prompt_tokens_details.cached_tokens >= lengths[client]
            lengths[client] = usage.prompt_tokens
            messages += [{"role": "assistant", "content": "So."}, *user("And?")]


def test_claude_codes_first_request_is_answered_without_a_key(command):
    assert command.ask("/api/hello").status == 200


def test_a_key_is_needed_for_all_but_health(command):
    with pytest.raises(openai.AuthenticationError):
        command.client.with_options(api_key="wrong").models.list()
    assert (command.ask(CHAT, {"messages": user("hello")}).status, command.ask("/health").status) == (401, 200)


@pytest.mark.parametrize(
    "path", ["/v1/responses", "/v1/responses/input_tokens", "/v1/messages", "/v1/messages/count_tokens", "/metrics"]
)
def test_the_key_the_host_check_and_the_size_limit_cover_every_route(command, path):
    def ask(**headers):
        response = command.ask(path, body, headers={name.replace("_", "-"): each for name, each in headers.items()})
        if response.status != 200:
            assert json.loads(response.data).get("type") == ("error" if "messages" in path else None)
        return response.status

    body = None if path == "/metrics" else {"messages" if "messages" in path else "input": user("hi"), "max_tokens": 1}
    assert ask() == ask(x_api_key="wrong") == ask(Authorization="Basic secret") == 401
    assert ask(x_api_key="secret") == ask(Authorization="Bearer secret", x_api_key="unused") == 200
    assert ask(x_api_key="secret", Host="other.example") == 403
    if body:
        assert ask(x_api_key="secret", Content_Length=str(LARGEST_BODY + 1)) == 413


@pytest.mark.posix
def test_sigterm_ends_the_server_cleanly_and_no_prompt_is_logged(tiny):
    with serve_command(tiny().folder) as endpoint:
        endpoint.chat("a private matter", max_tokens=3)
        assert endpoint.ask(CHAT, {"messages": [{"role": "a private matter"}]}).status == 400
        endpoint.process.send_signal(signal.SIGTERM)
        output, log = endpoint.process.communicate(timeout=PATIENCE)
    assert (endpoint.process.returncode, output) == (0, "")
    assert "3 new" in log
    assert "private" not in log
    assert "Traceback" not in log


def test_a_shutdown_hangs_up_quietly_on_a_client_that_has_sent_half_a_body(backend, monkeypatch, caplog):
    monkeypatch.setattr(app, "_TO_READ", 0.1)
    with serving(backend.model) as endpoint:
        stalled = endpoint.send(CHAT, b"{", headers={"Content-Length": "50"})
        wait_until(lambda: endpoint.server.server_state.tasks)
    with contextlib.closing(stalled), pytest.raises(ConnectionError):
        stalled.getresponse()
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_shutdown_tells_running_and_waiting_clients(backend):
    backend.reply, backend.seconds_per_pass = "x" * 200, 0.2
    with serving(backend.model) as endpoint, ThreadPoolExecutor() as clients:
        answered = clients.submit(list, endpoint.chat("first", stream=True))
        waiting = clients.submit(endpoint.chat, "second")
        wait_until(lambda: endpoint.requests() == 2)
        endpoint.server.should_exit = True
        assert answered.exception().code == waiting.exception().code == "shutting_down"


def test_a_full_queue_gives_429_and_loses_nobody_who_is_in_it(backend):
    backend.go.clear()
    with serving(backend.model, queue=2) as endpoint, ThreadPoolExecutor(3) as clients:
        admitted = [clients.submit(endpoint.chat, "hello") for _ in range(3)]
        wait_until(lambda: endpoint.requests() == 3)
        for stream in (False, True):
            with pytest.raises(openai.RateLimitError):
                endpoint.chat("one too many", stream=stream)
        with pytest.raises(openai.BadRequestError):  # which need not wait
            endpoint.chat("x" * 300)
        backend.go.set()
        assert [each.result().choices[0].message.content for each in admitted] == ["Hello"] * 3


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_hang_up_cancel_their_work_whether_it_runs_or_waits(backend, stream):
    backend.go.clear()
    with serving(backend.model) as endpoint:
        connections = [endpoint.send(CHAT, {"messages": user("hello"), "stream": stream}) for _ in range(2)]
        wait_until(lambda: endpoint.requests() == 2 and backend.passes == 1)
        for connection in connections:
            connection.close()
        wait_until(lambda: endpoint.requests() == 0)
        backend.go.set()
        assert endpoint.chat("hello", max_tokens=1).choices[0].message.content == "H"
    assert backend.passes == 2


def test_only_this_machines_names_are_accepted_as_host(backend):
    accepted = ["localhost:8000", "127.0.0.1", "[::1]:80", "Proxy.example:443"]
    with serving(backend.model, host_names=["proxy.example"]) as endpoint:
        for host in [*accepted, "other.example", "localhost.example", "127.0.0.1.example:80"]:
            assert endpoint.ask("/v1/models", headers={"Host": host}).status == (200 if host in accepted else 403)


def test_web_pages_are_let_in_only_if_asked_for(backend):
    def permission(endpoint, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return endpoint.ask(CHAT, method="OPTIONS", headers=headers).getheader("Access-Control-Allow-Origin")

    with serving(backend.model) as endpoint:
        assert permission(endpoint, PAGE) is None
        form = {"Origin": PAGE, "Content-Type": "text/plain"}
        assert endpoint.ask(CHAT, {"messages": user("hello")}, headers=form).status == 403
    with serving(backend.model, origins=[PAGE], api_keys=["secret"]) as endpoint:
        assert (permission(endpoint, PAGE), permission(endpoint, "http://localhost:1")) == (PAGE, None)
        headers = {"Origin": PAGE, "Content-Type": "application/json", "Authorization": "Bearer secret"}
        response = endpoint.ask(CHAT, {"messages": user("hello")}, headers=headers)
        assert response.getheader("Access-Control-Allow-Origin") == PAGE
        assert json.loads(response.data)["choices"][0]["message"]["content"] == "Hello"


@pytest.mark.parametrize("host", [ELSEWHERE, "0.0.0.0", "::", ""])
def test_another_address_needs_a_key_or_an_opt_out(host):
    for key in (None, ""):
        with pytest.raises(HybridLoadError, match="--api-key"):
            Access(host, [] if key is None else [key])
    headers = Headers({"host": "server.example", "authorization": "Bearer secret"})
    assert Access(host, ["secret"]).refusal("GET", "/v1/models", headers) is None
    assert Access(host, ["other"]).refusal("GET", "/v1/models", headers).status == 401
    assert Access(host, no_api_key=True).refusal("GET", "/v1/models", headers) is None


def test_a_port_in_use_is_reported_before_the_model_is_read(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        finished = cli("serve", "absent.gguf", "--port", taken.getsockname()[1])
    assert finished.returncode == 1
    assert "Choose another --port" in finished.stderr
