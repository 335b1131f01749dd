"""The version of our custom calls, which `jax.export` stores in users' files.

A change to the operands, results or attributes of a call needs a new version, and a rule that still
reads the old one. docs/api.md describes each call.
"""

from stablehlo_lowering.ir.graph import Op

KNOWN_VERSIONS = (1,)


def check_version(op: Op) -> None:
    """A call without a version is in the first one."""
    version = op.attrs.get("mhlo.backend_config", {}).get("version", 1)
    if version not in KNOWN_VERSIONS:
        raise op.unsupported(
            f"{op['call_target_name']} was exported in version {version!r} of its format, and this"
            f" release reads up to {max(KNOWN_VERSIONS)}; upgrade jax-npu, or export it again"
        )
