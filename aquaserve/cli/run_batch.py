"""Answer a file of requests in OpenAI's batch format. After a kill, the same command goes on where it was."""

import argparse
import logging
from dataclasses import replace
from functools import partial

from aquaserve.cli.parser import add_settings, add_vllm_flags
from aquaserve.config import vllm_flags
from aquaserve.config.settings import NO_MODEL, SECTIONS, Config, ServerConfig
from aquaserve.config.values import user_path
from aquaserve.server.batch.journal import Journal, journal_path, open_journal
from aquaserve.server.batch.rows import Row, read_rows
from aquaserve.system.errors import UserError

log = logging.getLogger("aquaserve")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = partial(parser.add_argument, type=user_path, metavar="FILE", required=True)
    add("--input-file", "-i", help="JSON Lines, each with a custom_id, a url and a body")
    add("--output-file", "-o", help="gets a line for each, in their order")
    for section in SECTIONS:
        add_settings(parser, section, *["served_model_name"] * (section is ServerConfig))
    add_vllm_flags(parser)


def run(args: argparse.Namespace) -> int:
    config, source, output = Config.from_settings(vars(args)), args.input_file, args.output_file
    if not config.model.model:
        raise UserError(NO_MODEL)
    if any(str(path).startswith(("http:/", "https:/")) for path in (source, output)):
        raise UserError("The input and the output must be files of this machine, and not URLs.")
    if source.resolve() in (output.resolve(), journal_path(output).resolve()):
        raise UserError(f"The results would overwrite {source}. Choose another --output-file.")
    for notice in vllm_flags.notices(vars(args)):
        log.warning("%s", notice)
    rows = read_rows(source, repr((replace(config.model, download_dir=None), config.chat, config.model_names)))
    with open_journal(output) as journal:
        if done := sum(row in journal for row in rows):
            log.info("%d of %d rows were answered by an earlier run.", done, len(rows))
        if done < len(rows):
            _answer(config, [row for row in rows if row not in journal], journal)
        journal.finish(rows)
    failed = sum(row.id in journal.failed for row in rows)
    print(f"Wrote {output}: {len(rows) - failed:,} rows succeeded, and {failed:,} failed.")
    return int(failed == len(rows))


def _answer(config: Config, rows: list[Row], journal: Journal) -> None:
    import uvloop

    from aquaserve.calibration.bundles import locate_files, with_bundle
    from aquaserve.engine.client import EngineClient
    from aquaserve.engine.loop import load_engine
    from aquaserve.server.batch.run import answer_rows

    config = with_bundle(locate_files(config))
    with EngineClient(partial(load_engine, config.model, config.engine), config.engine.stall_seconds) as engine:
        uvloop.run(answer_rows(engine, config, rows, journal))
