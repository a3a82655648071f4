"""Shorthands for a launch that starts one engine."""

from moeconv.launch.reading import read_workers


def parse_launch(text):
    (launch,) = read_workers(text)
    return launch


def for_output(launch, location, changes):
    """The command alone, with any secret that it has."""
    return launch.host.command.edited(launch.replacing(location, changes).edits)
