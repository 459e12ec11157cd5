from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from aquaserve.replicas.metrics import merge

NAME = 'a {"model"}\n# HELP'


def page(tokens):
    registry = CollectorRegistry()
    Counter("tokens", "Tokens {read}.", ["model_name"], registry=registry).labels(NAME).inc(tokens)
    Histogram("seconds", "Time.", ["model_name"], registry=registry).labels(NAME).observe(tokens)
    return generate_latest(registry)


def test_each_family_stands_once_with_the_samples_of_every_replica():
    parsed = list(text_string_to_metric_families(merge({"a": page(3), "b": page(5), "dead": b""}).decode()))
    families = {family.name: family for family in parsed}
    assert len(families) == len(parsed)
    assert (families["tokens"].type, families["seconds"].type) == ("counter", "histogram")
    for family, name in (("tokens", "tokens_total"), ("seconds", "seconds_sum")):
        found = [(one.labels, one.value) for one in families[family].samples if one.name == name]
        assert found == [({"replica": "a", "model_name": NAME}, 3), ({"replica": "b", "model_name": NAME}, 5)]
