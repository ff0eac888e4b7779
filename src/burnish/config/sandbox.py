"""Where the programs that a model writes are run, and their limits."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_serializer, model_validator

from burnish.config.fields import Section, Text
from burnish.urls import public_url


class Sandbox(Section):
    isolation: Literal["bubblewrap", "none"] = "bubblewrap"
    """`none` runs programs with your own rights, files and network. Only for a machine that is isolated already."""
    url: Text | None = None
    """A SandboxFusion server, which then runs the programs."""
    token_env: Text | None = None
    """The environment variable that holds that server's token."""
    timeout: PositiveFloat = 10.0
    """Seconds for one run of a program."""
    memory_mb: Annotated[int, Field(ge=64)] = 1024
    """MiB for a program, with all its processes."""
    processes: Annotated[int, Field(ge=2)] = 32
    """Processes and threads that a program may have at once."""
    output_kb: PositiveInt = 1024
    """KiB that a program may print."""
    disk_mb: PositiveInt = 64
    """MiB of files that a program may write."""
    concurrency: PositiveInt | None = None
    """Programs that run at once. Unset: one for each core, or 16 on a server."""

    @field_serializer("url")
    def _without_secrets(self, url: str | None) -> str | None:
        return url and public_url(url)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.token_env and not self.url:
            raise ValueError("token_env needs url")
        for key in ("isolation", "processes", "disk_mb") if self.url else ():
            if getattr(self, key) != Sandbox.model_fields[key].default:
                raise ValueError(f"the server at url decides on {key}; remove one of the two keys")
        return self
