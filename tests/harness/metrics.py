"""Reads a server's `/metrics` page."""

from prometheus_client.parser import text_string_to_metric_families


def samples_of(page):
    """A function that gives the value of one of ll_ep's metrics, by its labels."""
    samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]

    def value(name, **labels):
        wanted = f"ll_ep_{name}", {label: str(each) for label, each in labels.items()}
        (found,) = [sample.value for sample in samples if (sample.name, sample.labels) == wanted]
        return found

    return value
