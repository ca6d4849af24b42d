"""Validates VCL, builds varnishd's command line, and loads VCL into a running node."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

import msgspec

from shelfedge.common.errors import SetupError
from shelfedge.protocol import edges
from varnish.settings import VarnishSettings

# The optimiser takes two thirds of a start's time, and the compiled VCL only 1% of a hit's.
# Debian 13 has no plain `gcc`.
_COMPILER = f"{sysconfig.get_config_var('MULTIARCH')}-gcc"
_COMPILE_COMMAND = f"exec {_COMPILER} -fstack-protector-strong -pthread -fpic -shared -o %o %s"
_PARAMETERS = {
    "cc_command": _COMPILE_COMMAND,
    # Request limits exceed nginx's: over a limit, Varnish disconnects, which nginx counts as a failure.
    "http_req_size": "80k",
    "http_req_hdr_len": "72k",
    "http_max_hdr": 160,
    # Response limits exceed the gateway's.
    "http_resp_hdr_len": "49k",
    "http_resp_size": "56k",
    "workspace_client": "384k",
    # Comparing an object's keys with the recent log must never reach this limit.
    "pcre2_match_limit": 100_000_000,
    # A thread waits this long for its connection's next request. Releasing it zeroes its workspace.
    "timeout_linger": 0.2,
    "timeout_idle": edges.SERVER_IDLE_SECONDS,
    "backend_idle_timeout": edges.CLIENT_IDLE_SECONDS,
    # A server that has recovered is used immediately.
    "backend_remote_error_holddown": 0,
    "backend_local_error_holddown": 1,
    # `varnishadm vcl.show` truncates the VCL at this size.
    "cli_limit": "1m",
    "max_restarts": 8,
    "max_retries": 8,
    # The VCL sets every TTL, and short-lived objects count against the cache's size too.
    "default_ttl": 0,
    "default_grace": 0,
    "shortlived": 0,
    # Storage for a large response is allocated in small chunks, each of which may evict many small objects.
    "fetch_maxchunksize": "256k",
    "nuke_limit": 10_000,
}

# Varnish zeroes a fetch's workspace after use, which at 1 MB is a quarter of its time for a miss.
# Only a backend's tags and a user's VCL need that much.
_FETCH_WORKSPACE, _CATALOGUE_FETCH_WORKSPACE = "1m", "256k"

# Formatting these log records takes about a sixth of a hit's time, and they contain cookies and the secret.
_DETAIL_RECORDS = (
    *("ReqHeader", "ReqUnset", "ReqProtocol", "RespHeader", "RespUnset", "RespProtocol", "RespReason"),
    *("BereqHeader", "BereqUnset", "VCL_call", "VCL_return", "Timestamp", "Filters", "Debug", "ReqAcct"),
    *("Hit", "BerespHeader", "BerespUnset", "BerespProtocol", "BerespReason", "BereqProtocol", "BereqAcct"),
    *("Storage", "Fetch_Body", "Length", "BackendClose"),
)

# The jail's users must be able to read the manager's files. The workdir's parent denies other users access.
UMASK = 0o022


# The jailed compiler may be unable to open the VCL file, so each start copies it to the working directory.
_BOOT_SCRIPT = 'install -d "$3" && cd "$3" && install -m 640 -g "$1" "$2" boot.vcl && shift 3 && exec "$@"'


def _build_base_command(vcl_path: Path, workdir: Path) -> list[str]:
    """Under root, the compiler runs as `varnish` and the worker as `vcache`. Debian's package adds both."""
    is_root = os.geteuid() == 0
    jail, group = ("unix,user=varnish,workuser=vcache", "varnish") if is_root else ("none", str(os.getegid()))
    return [
        *("sh", "-c", _BOOT_SCRIPT, "sh", group, str(vcl_path.absolute()), str(workdir.absolute())),
        *(
            _find_program("varnishd"),
            "-j",
            jail,
            "-n",
            str(workdir.absolute()),
            "-f",
            "/proc/self/cwd/boot.vcl",
        ),
    ]


def validate_vcl(vcl_path: Path) -> None:
    with tempfile.TemporaryDirectory() as parent:
        argv = _build_base_command(vcl_path, Path(parent, "work"))
        _run_command(f"Varnish rejects {vcl_path}", [*argv, "-C", "-p", f"cc_command={_COMPILE_COMMAND}"])


def build_command(
    settings: VarnishSettings, vcl_path: Path, workdir: Path, *, is_catalogue_only: bool = False
) -> list[str]:
    parameters = _PARAMETERS | {
        "workspace_backend": _CATALOGUE_FETCH_WORKSPACE if is_catalogue_only else _FETCH_WORKSPACE
    }
    if not settings.full_log:
        parameters["vsl_mask"] = ",".join(f"-{record}" for record in _DETAIL_RECORDS)
    return [
        *_build_base_command(vcl_path, workdir),
        *("-F", "-T", "127.0.0.1:0"),
        *("-a", f"public={edges.validate_address(settings.listen)}"),
        *("-a", f"private={edges.validate_address(settings.private_listen)}"),
        *("-s", f"malloc,{settings.memory_mb}m", "-s", f"Transient=malloc,{settings.transient_mb}m"),
        *(word for name, value in parameters.items() for word in ("-p", f"{name}={value}")),
    ]


def load_vcl(workdir: Path, vcl_path: Path, *, is_catalogue_only: bool = False) -> None:
    """Switches a running node to this VCL, keeping its cache. A workspace is enlarged, but never reduced."""

    def run_varnishadm(*words: str) -> str:
        argv = [_find_program("varnishadm"), "-n", str(workdir.absolute()), "-t", "30", *words]
        return _run_command(f"Varnish did not load {vcl_path}", argv)

    # The position and the key index persist only while a loaded VCL imports their VMODs.
    name = f"shelfedge_{time.time_ns()}"
    # The jailed compiler cannot open `vcl_path`, so it reads a copy. It runs in a subdirectory of `workdir`.
    with tempfile.NamedTemporaryFile(dir=workdir, suffix=".vcl") as copy:
        copy.write(vcl_path.read_bytes())
        copy.flush()
        os.fchown(copy.fileno(), -1, workdir.stat().st_gid)
        os.fchmod(copy.fileno(), 0o640)
        run_varnishadm("vcl.load", name, f"/proc/self/cwd/../{Path(copy.name).name}")
    if not is_catalogue_only:
        run_varnishadm("param.set", "workspace_backend", _FETCH_WORKSPACE)
    run_varnishadm("vcl.use", name)
    for loaded in msgspec.json.decode(run_varnishadm("vcl.list", "-j"))[3:]:
        if loaded["status"] == "available":
            run_varnishadm("vcl.discard", loaded["name"])


def read_counters(workdir: Path) -> dict[str, str]:
    """Return a running node's hit and miss counts, as the headers of a POST to `edges.COUNTS_PATH`."""
    names = ("MAIN.cache_hit", "MAIN.cache_miss", "MAIN.s_pass")
    argv = [_find_program("varnishstat"), "-n", str(workdir.absolute()), "-t", "0", "-j"]
    output = _run_command("varnishstat failed", argv + [word for name in names for word in ("-I", name)])
    counters = msgspec.json.decode(output)["counters"]
    if len(counters) < len(names):
        raise SetupError("Varnish has not started yet")
    hits, misses, passes = (counters[name]["value"] for name in names)
    return {edges.HITS: str(hits), edges.MISSES: str(misses + passes)}


def _find_program(name: str) -> str:
    if found := shutil.which(name) or shutil.which(name, path=os.pathsep.join(["/usr/sbin", "/usr/bin"])):
        return found
    raise SetupError(f"{name} is not installed: run scripts/setup, or install varnish and varnish-modules")


def _run_command(failure: str, argv: list[str]) -> str:
    result = subprocess.run(argv, capture_output=True, text=True, errors="replace", check=False, umask=UMASK)
    if result.returncode:
        raise SetupError(f"{failure}: {' '.join((result.stdout + result.stderr).split())[:500]}")
    return result.stdout
