"""`python -m maester.config.reference` prints docs/settings.md."""

import itertools

from maester.config.catalog import all_settings

_INTRODUCTION = """# Settings

`make docs` writes this page from the code. A name with a dot belongs in a TOML table, as
`data_dirs` under `[dataset]`. [Running jobs](running.md#where-settings-come-from) says where
settings come from.
"""


def reference_page() -> str:
    lines = [_INTRODUCTION]
    for section, settings in itertools.groupby(all_settings(), key=lambda each: each.section):
        lines += [f"## {section}", "", "| Setting | Default | Meaning |", "|---|---|---|"]
        for each in settings:
            default = f"`{each.default}`" if each.default else ""
            lines.append(f"| `{each.name}` | {default} | {each.description} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference_page(), end="")
