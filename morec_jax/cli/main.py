"""The `morec` command."""

import logging
import sys
import threading

from morec_jax.cli.commands import COMMANDS
from morec_jax.cli.flags import Flags
from morec_jax.errors import InputError, MorecError
from morec_jax.interrupts import Interrupted

HELP_FLAGS = {"--help", "-help", "-h"}


def _overview() -> str:
    commands = "\n".join(f"  {name:<11}{run.__doc__}" for name, (_, run) in COMMANDS.items())
    return f"Usage: morec COMMAND [flags]\n\n{commands}\n\n`morec COMMAND --help` lists its flags."


def run(arguments: list[str]) -> None:
    if not arguments or arguments[0] in {*HELP_FLAGS, "help"}:
        print(_overview())
        return
    name, *rest = arguments
    if name not in COMMANDS:
        raise InputError(f"Unknown command {name!r}. Choose one of: {', '.join(COMMANDS)}.")
    command, flags = COMMANDS[name], Flags()
    command.declare(flags)
    if HELP_FLAGS & set(rest):
        print(f"Usage: morec {name} [flags]\n{command.run.__doc__}\n{flags.format_help()}")
    else:
        command.run(**flags.parse(rest))


def _thread_failed(failure: threading.ExceptHookArgs) -> None:
    """TensorBoard's writer hands a full disk to the main thread, which reports it in one line."""
    if not type(failure.thread).__module__.startswith("tensorboard."):
        threading.__excepthook__(failure)


def _handle_unraisable(failure: "sys.UnraisableHookArgs") -> None:
    """After a failed restore, Orbax closes its event loop while TensorStore has reads pending."""
    if (failure.exc_type, str(failure.exc_value)) != (RuntimeError, "Event loop is closed"):
        sys.__unraisablehook__(failure)


def _filter_abandoned_reads(record: logging.LogRecord) -> bool:
    """A restore raises the error of its first failed read; asyncio would log those of the rest."""
    return not (record.exc_info and "tensorstore" in str(record.exc_info[1]))


def _show_progress() -> None:
    logger = logging.getLogger("morec_jax")
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax narrates saves and failures
    logging.getLogger("asyncio").addFilter(_filter_abandoned_reads)
    threading.excepthook = _thread_failed
    sys.unraisablehook = _handle_unraisable


def main() -> None:
    _show_progress()
    try:
        run(sys.argv[1:])
    except MorecError as error:
        sys.exit(f"morec: {error}")
    except Interrupted as stop:
        print(f"morec: {stop}", file=sys.stderr)
        sys.exit(stop.exit_code)
    except MemoryError as error:
        sys.exit(f"morec: out of memory. {error}")
    except KeyboardInterrupt:
        print("morec: interrupted.", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:
        sys.stdout = None  # nothing more can be flushed
        sys.exit(141)
