"""TLS, from the files that vLLM's flags name."""

import logging
import os
import ssl

from aquaserve.config.settings import ServerConfig
from aquaserve.system.errors import UserError

logger = logging.getLogger("aquaserve")


class Certificates:
    """Holds the context for new connections, and can load renewed files into it."""

    def __init__(self, config: ServerConfig) -> None:
        self._config, self.context = config, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.verify_mode = ssl.VerifyMode(config.ssl_cert_reqs)
        try:
            if config.ssl_ciphers:
                self.context.set_ciphers(config.ssl_ciphers)
        except ssl.SSLError:
            raise UserError("--ssl-ciphers names no cipher that OpenSSL has.") from None
        self._loaded = self._stamps()
        self._load(self.context)

    def refresh(self) -> None:
        """Loads the files again if they have changed. A pair that doesn't fit, as in mid-renewal, changes nothing."""
        if self._loaded != (stamps := self._stamps()):
            self._loaded = stamps
            try:
                self._load(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))  # a failure would leave ours with half a pair
                self._load(self.context)
                logger.info("The TLS certificate was loaded again.")
            except UserError as error:
                logger.warning("%s The last one stays in use.", error)

    def _stamps(self) -> list[int | None]:
        config = self._config
        paths = filter(None, (config.ssl_certfile, config.ssl_keyfile, config.ssl_ca_certs))
        return [path.stat().st_mtime_ns if os.path.exists(path) else None for path in paths]

    def _load(self, context: ssl.SSLContext) -> None:
        config = self._config
        assert config.ssl_certfile
        files = " and ".join(str(path) for path in (config.ssl_certfile, config.ssl_keyfile) if path)
        try:
            context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile, password="")  # or it would prompt
            if config.ssl_ca_certs:
                files = str(config.ssl_ca_certs)
                context.load_verify_locations(config.ssl_ca_certs)
        except ssl.SSLError as error:
            cause = (error.reason or "").replace("_", " ").lower() or "they must be PEM, and the key not encrypted"
            raise UserError(f"Can't use {files} for TLS: {cause}.") from None
        except OSError as error:
            raise UserError(f"Can't read {files}: {error.strerror}.") from None
