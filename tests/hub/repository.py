"""The stand-in Hub's repositories: commits, branches, and how the Hub describes a file."""

import hashlib
from dataclasses import dataclass, field


def in_lfs(name):
    return name.endswith(".safetensors")


def oid(name, data):
    if in_lfs(name):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


@dataclass
class Repository:
    private: bool = True
    gated: bool = False
    commits: dict = field(default_factory=dict)  # by id, oldest first: each one's files
    parents: dict = field(default_factory=dict)
    branches: dict = field(default_factory=dict)
    stored: dict = field(default_factory=dict)  # LFS objects, committed or not

    def __post_init__(self):
        self.commit("main", {".gitattributes": b"*.safetensors filter=lfs\n"})

    def resolve(self, revision):
        return revision if revision in self.commits else self.branches.get(revision)

    def files(self, revision="main"):
        return self.commits[self.resolve(revision)]

    def history(self, revision="main"):
        """Commit ids, newest first."""
        commit = self.resolve(revision)
        while commit:
            yield commit
            commit = self.parents[commit]

    def commit(self, branch, changes):
        """`changes` has None for a file to delete."""
        parent = self.branches.get(branch)
        files = {**self.commits.get(parent, {}), **changes}
        commit = hashlib.sha1(f"{id(self)} {len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = {name: data for name, data in files.items() if data is not None}
        self.parents[commit], self.branches[branch] = parent, commit
        self.stored |= {oid(n, data): data for n, data in changes.items() if data and in_lfs(n)}
        return commit

    def tree(self, commit):
        for name, data in sorted(self.commits[commit].items()):
            entry = {"type": "file", "path": name, "size": len(data), "oid": oid(name, data)}
            if in_lfs(name):  # the entry's own id is then that of a pointer
                lfs = {"oid": entry["oid"], "size": len(data), "pointerSize": 130}
                entry |= {"lfs": lfs, "oid": oid("pointer", entry["oid"].encode())}
            yield entry
