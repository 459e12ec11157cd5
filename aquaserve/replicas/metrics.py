"""The replicas' metrics as one page. They are labelled, not summed, since a sum would fall when a replica died."""

from collections.abc import Mapping


def merge(pages: Mapping[str, bytes]) -> bytes:
    """Takes each replica's name and Prometheus text. The format wants a family's samples together, under one head."""
    families: dict[bytes, list[bytes]] = {}
    for replica, page in sorted(pages.items()):
        for line in page.splitlines(keepends=True):
            if line.startswith(b"# HELP"):
                family = families.setdefault(line, [line])
            elif not line.startswith(b"#"):  # every sample has labels, model_name at least
                family.append(line.replace(b"{", b'{replica="%s",' % replica.encode(), 1))
            elif len(family) == 1:
                family.append(line)
    return b"".join(line for family in families.values() for line in family)
