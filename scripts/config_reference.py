"""Writes docs/config.md from the config's schema. With --check, fails if that would change it."""

import sys
from itertools import groupby
from pathlib import Path

import yaml

from ftnb import Config
from ftnb.config._messages import fields

PAGE = Path(__file__).parent.parent / "docs" / "config.md"
OPENING = """# Settings

<!-- Written by scripts/config_reference.py: change the descriptions in nbs/config, then run `make export`. -->

One set of settings serves YAML files, the command line and Python. Later ones are laid over earlier ones.

```yaml
# run.yaml
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, quant: 4bit}
data: {path: chats.jsonl}
train: {epochs: 2}
```

```sh
ftnb train run.yaml train.lr=1e-4
```

```python
ftnb.train("run.yaml", train={"lr": 1e-4})
```

`model=X` is short for `model.name=X`, and `data=X` for `data.path=X`. A key left blank has its default. `run` and `fit`
say how a run proceeds and may change between launches; the rest decide what is learned.
"""


def row(key, field) -> str:
    default = (
        ""
        if field.default in (None, {}, [])
        else f"`{yaml.safe_dump(field.default, default_flow_style=True, width=9999).splitlines()[0]}`"
    )
    choices = [
        choice
        for kind in (field.annotation, *getattr(field.annotation, "__args__", ()))
        for choice in getattr(kind, "__args__", ())
        if isinstance(choice, str)
    ]
    listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if len(choices) > 1 else ""
    text = field.description.replace("|", "\\|").replace("<", "&lt;")
    return f"| `{key}` | {default} | {text}{listed} |"


parts = [OPENING]
for section, settings in groupby(fields(Config), key=lambda item: item[0].partition(".")[0] if "." in item[0] else ""):
    about = f"## {section}\n\n{Config.model_fields[section].annotation.__doc__}" if section else "## The kind of run"
    parts.append(
        "\n".join([about, "", "| Key | Default | Meaning |", "|---|---|---|", *(row(*each) for each in settings), ""])
    )
text = "\n".join(parts)
if "--check" not in sys.argv:
    PAGE.write_text(text, encoding="utf-8")
elif PAGE.read_text(encoding="utf-8") != text:
    sys.exit("docs/config.md is out of step with the config: run `make export`.")
