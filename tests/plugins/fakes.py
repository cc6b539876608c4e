"""Plugins with made-up images, and the ways in which an installed one goes bad."""

import json

from bnb_build.options import Options
from bnb_build.packing import pack
from bnb_core.plugins.cuda.advice import OFFERED
from bnb_core.plugins.cuda.library import LIBRARY_FILE
from bnb_core.plugins.cuda.manifest import MANIFEST_FILE, _checksum
from bnb_core.plugins.cuda.support import targets_of
from bnb_core.plugins.cuda.table import FAMILIES
from bnb_core.plugins.cuda.versions import plugin_name


def image_of(family, target):
    return f"{family} for {target};".encode() * 200


def write_distribution(site, name, **files):
    folder = site / f"{name.replace('-', '_')}-0.1.0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0.1.0\n")
    for stem, content in files.items():
        (folder / f"{stem}.{'json' if stem == 'direct_url' else 'txt'}").write_bytes(content)


def write_plugin(site, toolkit, support=None, mode="size"):
    """Install a plugin as pip would, and return its package's folder."""
    support = support or OFFERED[toolkit]
    name = plugin_name(toolkit)
    images = {
        (family.name, target): image_of(family.name, target)
        for family in FAMILIES.values()
        for target in targets_of(support.archs)
        if family.builds_for(target.arch)
    }
    manifest, library = pack(images, Options(support, "host", mode))
    package = site / f"mock_{name}"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / LIBRARY_FILE).write_bytes(library)
    (package / MANIFEST_FILE).write_text(manifest.dumps(library))
    write_distribution(site, f"bnb-{name}", entry_points=f"[bnb_core.plugins]\n{name} = {package.name}\n".encode())
    return package


def rewrite(name, change):
    """A fault that passes the content of one file through `change`."""
    return lambda package: (package / name).write_bytes(change((package / name).read_bytes()))


def rebuilt(change):
    """A fault that `change`s the manifest's fields and keeps the checksum right, as another build would."""

    def fault(package):
        fields = json.loads((package / MANIFEST_FILE).read_text())
        del fields["sha256"]
        change(fields)
        fields["sha256"] = _checksum(fields, (package / LIBRARY_FILE).read_bytes())
        (package / MANIFEST_FILE).write_text(json.dumps(fields))

    return fault
