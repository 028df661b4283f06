"""Reading a running server's state through its HTTP API."""

from prometheus_client.parser import text_string_to_metric_families


def get_shot_ids(client):
    """Return the shot ids by class name. The key None is the background."""
    gallery = client.get("/api/classes").json()
    return {entry["name"]: entry["shots"] for entry in gallery["classes"]} | {None: gallery["background"]}


def get_metric_samples(client, name):
    """Return the (labels, value) pairs of the metric `name`."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    return [(sample.labels, sample.value) for family in families for sample in family.samples if sample.name == name]


def get_zone_boxes(client):
    """Return {camera name: {zone name: box}}. The whole frame is {None: None}."""
    cameras = client.get("/api/status").json()["cameras"]
    return {camera["name"]: {zone["zone"]: zone["box"] for zone in camera["zones"]} for camera in cameras}
