"""The manual's table of releases, from the code. `python -m tests.release_table` prints it."""

from moeconv.engines.serving import WINDOWS


def release_table():
    rows = ["| Releases | How they differ from the newest |", "|---|---|"]
    for window in WINDOWS:
        for each in window.differences:
            span = each.first if each.first == each.last else f"{each.first} to {each.last}"
            rows.append(f"| {window.newest.title} {span} | {each.what} |")
    return "\n".join(rows)


def release_list():
    return "\n".join(f"- {window.newest.title} {', '.join(window.releases)}" for window in WINDOWS)


if __name__ == "__main__":
    print(release_list(), release_table(), sep="\n\n")
