"""Checks that the hosts of a run have the same settings, versions and folder."""

import importlib.metadata
import platform
import secrets
import time

from attn_jax.config.loading import as_flat_dict
from attn_jax.config.rules import OnResume
from attn_jax.config.schema import RULES, Config
from attn_jax.devices.hosts import Hosts
from attn_jax.devices.runtime import Runtime
from attn_jax.errors import UserError
from attn_jax.files.paths import entries, remove
from attn_jax.files.writing import write_text
from attn_jax.storage.run_folder import RunFolder

_PACKAGES = ("attn-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "sentencepiece", "numpy")
_SHARED_DISK_SECONDS = 90  # NFS may show a new file a minute late


def check_same_settings(config: Config, runtime: Runtime, hosts: Hosts) -> None:
    if hosts.count > 1:
        settings = {key: x for key, x in as_flat_dict(config).items() if RULES[key].on_resume is not OnResume.EACH_HOST}
        hosts.check_same(settings | {"devices": str(runtime), **versions()}, "Start every host alike.")


def versions() -> dict[str, str]:
    found = {name: package.version for name in _PACKAGES for package in importlib.metadata.distributions(name=name)}
    return {"python": platform.python_version(), **found}


def check_same_folder(run: RunFolder, hosts: Hosts) -> None:
    """Checks that all hosts see a file that the leader writes, since equal paths may be on different disks."""
    if hosts.count == 1:
        return
    sign = run.path / f".{hosts.gather(secrets.token_hex(8))[0]}"
    hosts.by_leader(lambda: write_text(sign, ""))

    def look() -> None:
        deadline = time.monotonic() + _SHARED_DISK_SECONDS
        while sign not in entries(run.path):
            if time.monotonic() > deadline:
                raise UserError(
                    f"{run.path} is not host 0's run folder. Give all hosts one, on a shared disk or gs://."
                )
            time.sleep(1)

    try:
        hosts.together(look)
    finally:
        if hosts.is_leader:
            remove(sign)
