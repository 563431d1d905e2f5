"""`Workspace`: blobs and nets by name, and the set of named workspaces."""

from __future__ import annotations

from typing import Any, ClassVar

from google.protobuf.message import DecodeError

from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime.blobs import Blob
from demitasse.caffe2.runtime.errors import NetError
from demitasse.caffe2.runtime.nets import CreatedNet, require_inputs
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.caffe2.runtime.plans import run_plan
from demitasse.errors import BadType


def name_of(name: Any) -> str:
    if isinstance(name, bytes):
        try:
            return name.decode()
        except UnicodeError:
            raise NetError(f"the name {name!r} is not UTF-8") from None
    if not isinstance(name, str) and not hasattr(name, "GetUnscopedName"):
        raise BadType(f"a name is a string or a BlobReference, not a {type(name).__name__}")
    return str(name)


def message_from(kind: Any, given: Any) -> Any:
    """A copy of a message, from one, from its bytes, or from a net, step or plan that holds it."""
    given = given.Proto() if hasattr(given, "Proto") else given
    name = kind.DESCRIPTOR.name
    if isinstance(given, kind):
        copy = kind()
        copy.CopyFrom(given)
        return copy
    if getattr(getattr(given, "DESCRIPTOR", None), "name", None) == name:
        given = given.SerializeToString()  # It is from another definition of the same message.
    if not isinstance(given, bytes):
        raise BadType(f"a {name} or its bytes was expected, not a {type(given).__name__}")
    try:
        return kind.FromString(given)
    except (DecodeError, UnicodeError) as error:
        raise NetError(f"the bytes are not those of a {name}: {error}") from None


class Workspace:
    """A child sees its parent's blobs, and writes to them. Blobs that it makes are its own."""

    #: The workspace that the functions of the module `workspace` work on.
    current: ClassVar[Workspace]

    def __init__(self, parent: Workspace | None = None, *, root_folder: str = ".") -> None:
        self._parent, self.root_folder = parent, root_folder
        self._blobs: dict[str, Blob] = {}
        self.nets: dict[str, CreatedNet] = {}

    @property
    def blobs(self) -> dict[str, Blob]:
        return {**(self._parent.blobs if self._parent else {}), **self._blobs}

    def _find(self, name: str) -> Blob | None:
        found = self._blobs.get(name)
        return self._parent._find(name) if found is None and self._parent else found

    def has_blob(self, name: Any) -> bool:
        return self._find(name_of(name)) is not None

    def blob(self, name: Any) -> Blob:
        if (found := self._find(name := name_of(name))) is None:
            raise NetError(f"the blob {name!r} does not exist")
        return found

    def create_blob(self, name: Any) -> Blob:
        return self._find(name := name_of(name)) or self._blobs.setdefault(name, Blob(name))

    def create_local_blob(self, name: str) -> Blob:
        """One that hides any of the same name in the parent."""
        return self._blobs.setdefault(name, Blob(name))

    def share_blob(self, name: str, blob: Blob) -> None:
        """Give a blob of another workspace a name in this one."""
        self._blobs[name] = blob

    def remove_blob(self, name: Any) -> bool:
        return self._blobs.pop(name_of(name), None) is not None

    def feed_blob(self, name: Any, value: Any, device_option: Any = None) -> bool:
        if (blob := self._find(name := name_of(name))) is not None:
            return blob.feed(value, device_option)
        (blob := Blob(name)).feed(value, device_option)
        self._blobs[name] = blob
        return True

    def fetch_blob(self, name: Any) -> Any:
        return self.blob(name).fetch()

    def create_net(self, net: Any, overwrite: bool = False) -> CreatedNet:
        proto = message_from(caffe2_pb2.NetDef, net)
        if not proto.HasField("name"):
            raise NetError("a net must have a name to be created")
        if proto.name in self.nets and not overwrite:
            raise NetError(f"net {proto.name!r} exists already; to replace it, pass overwrite=True")
        created = self.nets[proto.name] = CreatedNet(proto, self)
        return created

    def net(self, name: str) -> CreatedNet:
        if name not in self.nets:
            raise NetError(f"net {name!r} does not exist: it must first be created")
        return self.nets[name]

    def run_operator(self, op: Any) -> None:
        node = NetOperator(message_from(caffe2_pb2.OperatorDef, op))
        require_inputs([node], self)
        node.bind(self, is_brief=True)()

    def run_net(self, net: Any) -> None:
        CreatedNet(message_from(caffe2_pb2.NetDef, net), self, is_brief=True).run()

    def run_plan(self, plan: Any) -> None:
        run_plan(message_from(caffe2_pb2.PlanDef, plan), self)

    def run(self, work: Any) -> None:
        """Run an operator, a net or a plan once."""
        proto = work.Proto() if hasattr(work, "Proto") else work
        ways = {"OperatorDef": self.run_operator, "NetDef": self.run_net, "PlanDef": self.run_plan}
        kind = getattr(getattr(proto, "DESCRIPTOR", None), "name", type(work).__name__)
        if kind not in ways:
            raise BadType(f"an operator, a net or a plan can be run, but not a {kind}")
        ways[kind](proto)


Workspace.current = Workspace()
