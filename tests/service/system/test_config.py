"""Settings: where they come from, and the limits that they set."""

import re

import pytest

import hostcall
from fake_device import FakeDevice
from hostcall import HostcallError
from hostcall_service.system import config
from support import COUNT, ROOT, build, hostcall_command, output, print_numbers

KEY = "ab" * 32


def load(tmp_path, text, **flags):
    (tmp_path / "c.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return config.load(str(tmp_path / "c.toml"), False, flags)


def test_the_sample_has_every_setting_at_its_default(tmp_path):
    sample = (ROOT / "deploy" / "hostcall.toml").read_text()
    assert set(re.findall(r"^#(\w+) =", sample, re.M)) == set(config.SETTINGS)
    assert load(tmp_path, re.sub(r"(?m)^#(?=\w)", "", sample)) == config.Config()


def test_flags_come_before_the_environment_and_that_before_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOSTCALL_SERVE_USER_JOBS", "2")
    monkeypatch.setenv("HOSTCALL_SERVE_JOB_SITES", "2")
    found = load(tmp_path, "user_segments = 1\nuser_jobs = 1\njob_sites = 1", job_sites="3")
    assert (found.user_segments, found.user_jobs, found.job_sites) == (1, 2, 3)


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff\r\nstore_bytes = "2 GiB"\r\n\r\n',
        'Store-Bytes = " 2g "',
        "STORE_BYTES = 2147483648",
        'store_bytes = "2048MiB"  # comment',
        'store_bytes = "2.147483648 GB"',
    ],
)
def test_a_file_as_people_write_it(tmp_path, text):
    assert load(tmp_path, text) == config.Config(store_bytes=2 << 30)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stor_bytes = 1", r"c.toml: stor_bytes is not a setting: did you mean store_bytes\?"),
        ("[limits]\nuser_jobs = 1", "limits is not a setting"),
        ("store_bytes = 20 GiB", "line 1.*needs quotes"),
        ('store_bytes = "lots"', "store_bytes = 'lots': must be a size"),
        ('store_bytes = "1,5 GiB"', "must be a size"),
        ("store_bytes = 100", "must be from 4 MiB"),
        ("user_jobs = true", "user_jobs = True: must be a whole number"),
        ("user_jobs = 1\nUser_Jobs = 2", "user_jobs is set twice"),
        ("job_sites = 70000", "from 1 to 65,536"),
        ("sync_seconds = nan", "seconds"),
        ('forward_errors = "maybe"', "true or false"),
        ("metrics_address = 9470", "HOST:PORT"),
        ('tcp_key_file = "key"', "absolute path"),
        ('tcp_address = "127.0.0.1:1"', "needs both tcp_key_file and tcp_allow"),
        ('tcp_allow = ["root:abc"]', "64 hex digits"),
        (f'tcp_allow = ["no such user:{KEY}"]', "there is no user"),
        (f'tcp_allow = ["0:{KEY}", "1:{KEY}"]', "one key to two users"),
        ("user_jobs = 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_wrong_key_or_value_is_named(tmp_path, text, message):
    with pytest.raises(HostcallError, match=message):
        load(tmp_path, text)


def test_serve_checks_its_settings(home, monkeypatch):
    hostcall_command("serve", "--check", "--user-jobs", "5")
    assert b"--user-jobs = 'x'" in hostcall_command("serve", "--user-jobs=x", status=2).stderr
    assert b"cannot read" in hostcall_command("serve", "--config", home, status=2).stderr
    monkeypatch.setenv("HOSTCALL_SERVE_COLOUR", "1")
    with pytest.raises(HostcallError, match="could not start: HOSTCALL_SERVE_COLOUR is not a"):
        hostcall.attach()
    assert not home.exists()


@pytest.mark.serve("--string-bytes=100", "--call-text-bytes=1KiB")
def test_the_limits_on_text(backend, daemon, job, client):
    source = r'__global__ void k(char* s) { printf("%s|\n", s); printf("%2000d\n", 1); }'
    long = job.shared(200, "uint8")
    long[:-1] = ord("x")
    build(job, source)["k"]((1,), (1,), (long,))
    job.close()
    assert output(client, job) == b"x" * 100 + b"[cut]|\n" + b" " * 1024 + b"[cut]\n"


@pytest.mark.serve("--string-bytes=32KiB", "--frame-bytes=16KiB")
def test_the_limit_on_a_frame(backend, daemon, job, client):
    long = job.shared(20_000, "uint8")
    long[:-1] = ord("x")
    build(job, r'__global__ void k(char* s) { printf("%s|\n", s); }')["k"]((1,), (3,), (long,))
    job.close()
    [line] = set(output(client, job).splitlines())
    assert line.endswith(b"x[cut]|") and 12_000 < len(line) < 12_288  # 12 bytes of each 16


@pytest.mark.serve("--job-sites=1")
def test_the_limit_on_sites(daemon, processes):
    code = f"job = hostcall.attach(); build(job, {COUNT!r}); build(job, ' \\n' + {COUNT!r})"
    assert (
        "over 1 call sites on one device, which is the daemon's job_sites"
        in processes.run(code, status=1)[1]
    )


@pytest.mark.serve("--job-live-blocks=100")
def test_the_limit_on_live_blocks(daemon, job, client):
    build(job, "__global__ void k() { void* volatile p = malloc(1); }")["k"]((1,), (150,))
    assert [(leak.blocks, leak.exact) for leak in job.leaks()] == [(100, False)]
    assert "job_live_blocks" in client.ps(job.id)[0].problems[0]


@pytest.mark.serve("--job-note-bytes=64KiB")
def test_the_limit_on_notes(daemon, job, client):
    with pytest.warns(hostcall.HostcallWarning, match="notes? dropped"):
        for number in range(300):
            job.mark(f"mark {number:250}")
        job.close()
    [info] = client.ps(job.id)
    assert "past the daemon's job_note_bytes" in info.problems[0] and not info.errors_complete


@pytest.mark.serve("--user-segments=2", "--user-segment-bytes=60MiB")
def test_the_limits_on_segments(daemon, attach):
    with FakeDevice():
        with pytest.raises(HostcallError, match="user_segment_bytes is 60 MiB: end a job"):
            attach()
        with FakeDevice(), pytest.raises(HostcallError, match="you have 2 jobs attached"):
            attach(ring_bytes=64 << 10)
    attach(ring_bytes=64 << 10)


@pytest.mark.serve("--request-bytes=4KiB", "--reply-bytes=512KiB")
def test_the_limits_on_requests_and_replies(daemon, job, client):
    with pytest.raises(HostcallError, match="over 4 KiB, the daemon's request_bytes"):
        client.ps("x" * 5000)
    print_numbers(job, 200_000)
    job.close()
    sizes = [len(chunk) for chunk in client.raw(job.id)]
    assert max(sizes) <= 512 << 10 < sum(sizes)
