"""The episode graph: its attributes, how they batch, and the views that layers take of it."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.utils import cumsum

from pgfsl.errors import InputError
from pgfsl.graph.cliques import Cliques
from pgfsl.graph.schema import GLOBAL_TYPES, EdgeType, NodeType, Role
from pgfsl.ops.transfers import nonzero, on_host, select, upload, via_host

FUSED_TYPES = EdgeType.CLASS, EdgeType.MATCH  # the columns of ``is_listed``
STRUCTURE = (  # the attributes that say what each node is, which `EpisodeGraph.host` has
    *("node_type", "local_image", "local_subgraph", "batch", "class_id", "left_out"),
    *("patch_counts", "support_y", "num_ways", "num_support", "num_queries", "num_unlabelled"),
    *("num_patches", "num_subgraphs"),
)
View = TypeVar("View", bound=Callable[..., Tensor])


def _structural(view: View) -> View:
    """Marks a view of the structure alone. Off the CPU, it is worked out on the host."""

    @wraps(view)
    def routed(graph: "EpisodeGraph", *args: Any, **keywords: Any) -> Tensor:
        if (device := graph.node_type.device).type == "cpu":
            return view(graph, *args, **keywords)
        return upload(view(graph.host, *args, **keywords), device)

    return cast(View, routed)


def ranks(counts: Tensor) -> Tensor:
    """Returns each row's position in its group: ``[0, ..., c0 - 1, 0, ..., c1 - 1, ...]``."""
    starts = cumsum(counts)[:-1].repeat_interleave(counts)
    return torch.arange(len(starts), device=counts.device) - starts


class EpisodeGraph(Data):
    """One few-shot episode, or a PyG batch of them. Build it with `episode_graph`.

    An episode's items are its support, then its queries, then its unlabelled items. They are
    called images here, but may be anything that has tokens.

    Attributes:
        x: The tokens, ``[nodes, d]``.
        node_type: A `NodeType`, ``[nodes]``.
        local_image: A node's image within its episode, or -1 for a prototype, ``[nodes]``.
        local_subgraph: Its class subgraph within its episode, or -1 if it has none, ``[nodes]``.
        class_id: Each subgraph's class, counted through the batch, ``[subgraphs]``.
        left_out: Whether a subgraph is a leave-one-out copy, ``[subgraphs]``.
        patch_counts: The patch tokens of each image, ``[images]``.
        support_y: Labels within the episode, ``[support images]``.
        y: Optional labels that only losses read, ``[query images]``.
        text: Optional embeddings of the class names, ``[classes, any width]``.
        edge_index: Absent until a builder lists edges; sorted by target, ``[2, edges]``.
        edge_weight: ``[edges]``.
        edge_type: An `EdgeType` or a number of your own, ``[edges]``.
        is_listed: Whether class edges and match edges were listed, ``[episodes, 2]``.
        num_ways: ``[episodes]``, like ``num_support``, ``num_queries``, ``num_unlabelled``,
            ``num_subgraphs`` and ``num_patches``, which is the most that an image has.
    """

    def __inc__(self, key: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        if key.startswith("x_"):  # PyG would shift one whose name holds "index" or "batch"
            return 0
        return int(self.num_ways.sum()) if key == "class_id" else super().__inc__(key, value)

    def __cat_dim__(self, key: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        return 0 if key.startswith("x_") else super().__cat_dim__(key, value)

    def record_slices(self, counts: Mapping[str, Tensor]) -> None:
        """Lets ``to_data_list`` split attributes that were set on a whole batch.

        Args:
            counts: By attribute, the rows that each episode has, ``[episodes]``.
        """
        if not isinstance(self, Batch):
            return
        ptr = cumsum(torch.bincount(on_host(self.batch), minlength=len(self.num_ways)))
        self.ptr = upload(ptr, self.batch.device)
        slices, shifts = (
            dict(getattr(self, "_slice_dict", {})),
            dict(getattr(self, "_inc_dict", {})),
        )
        for key, rows in counts.items():
            slices[key], shifts[key] = cumsum(on_host(rows)), torch.zeros_like(on_host(rows))
        for key in self.index_keys():
            shifts[key] = ptr[:-1]
        shifts["class_id"] = cumsum(on_host(self.num_ways))[:-1]
        self._num_graphs, self._slice_dict, self._inc_dict = len(self.num_ways), slices, shifts

    def index_keys(self) -> list[str]:
        """Returns the attributes that hold node numbers: by PyG's rule, those named ``*index*``."""
        return [key for key in self.to_dict() if "index" in key and not key.startswith("x_")]

    @property
    def host(self) -> "EpisodeGraph":
        """The graph's types, labels and counts on the CPU, where reading them waits for no GPU.

        On the CPU it is the graph itself. Otherwise it has no tokens, edges or ``y``.
        """
        if self.node_type.is_cpu:
            return self
        return EpisodeGraph(**{key: on_host(self[key]) for key in STRUCTURE if key in self})

    @property
    @_structural
    def num_images(self) -> Tensor:
        """The items of all roles, ``[episodes]``."""
        return self.num_support + self.num_queries + self.num_unlabelled

    @property
    def node_episode(self) -> Tensor:
        """The episode of each node: ``batch``, or zeros for a single graph, ``[nodes]``."""
        return torch.zeros_like(self.node_type) if self.batch is None else self.batch

    @property
    @_structural
    def image_id(self) -> Tensor:
        """Each node's image, counted through the batch, or -1 for a prototype, ``[nodes]``."""
        return self._through_batch(self.local_image, self.num_images)

    @property
    @_structural
    def subgraph_id(self) -> Tensor:
        """Each node's class subgraph, counted through the batch, or -1 if none, ``[nodes]``."""
        return self._through_batch(self.local_subgraph, self.num_subgraphs)

    def _through_batch(self, local: Tensor, counts: Tensor) -> Tensor:
        """These ids are not stored, since PyG's batching would shift a -1 onto a real id."""
        if len(counts) == 1:
            return local
        return torch.where(local < 0, -1, local + cumsum(counts)[self.batch])

    @property
    def in_subgraph(self) -> Tensor:
        """Which nodes have a class: the support's and the prototypes, ``[nodes]``."""
        return self.local_subgraph >= 0

    @property
    @_structural
    def node_class(self) -> Tensor:
        """Each node's class, counted through the batch, or -1 if it has none, ``[nodes]``."""
        return torch.where(self.in_subgraph, self.class_id[self.subgraph_id], -1)

    @property
    @_structural
    def support_class(self) -> Tensor:
        """Each support image's class, counted through the batch, ``[support images]``."""
        return self.support_y + cumsum(self.num_ways)[:-1].repeat_interleave(self.num_support)

    @property
    @_structural
    def image_role(self) -> Tensor:
        """Each image's `Role`, ``[images]``."""
        counts = torch.stack([self.num_support, self.num_queries, self.num_unlabelled], 1)
        return torch.repeat_interleave(counts.flatten()) % len(Role)

    @property
    @_structural
    def is_query_image(self) -> Tensor:
        """Which images are queries, ``[images]``."""
        return self.image_role == Role.QUERY

    @property
    @_structural
    def image_nodes(self) -> Tensor:
        """The node of each image's global token, ``[images]``."""
        support, query, unlabelled = map(self.mask, GLOBAL_TYPES)
        return (support | query | unlabelled).nonzero().view(-1)

    @property
    def patch_types(self) -> tuple[NodeType, NodeType]:
        """The types of the finest support and query tokens: global ones if there are no patches."""
        num_patches = on_host(self.num_patches).tolist()
        if all(num_patches):
            return NodeType.SUPPORT_PATCH, NodeType.QUERY_PATCH
        if any(num_patches):
            raise InputError("A batch cannot mix episodes with and without patches.")
        return NodeType.SUPPORT_GLOBAL, NodeType.QUERY_GLOBAL

    @property
    def feature_names(self) -> list[str]:
        """The names of the further feature sets: each ``x_<name>`` that has a row per image."""
        named, images = self.to_dict().items(), len(self.patch_counts)
        return [key[2:] for key, value in named if key.startswith("x_") and len(value) == images]

    @_structural
    def mask(self, node_type: NodeType, *, copies: bool = False) -> Tensor:
        """Selects the nodes of one type.

        Args:
            node_type: The type.
            copies: If True, include leave-one-out copies.

        Returns:
            Booleans, ``[nodes]``.
        """
        mask = self.node_type == node_type
        if not copies and any(self.left_out.tolist()):
            mask &= ~(self.in_subgraph & self.left_out[self.subgraph_id])
        return mask

    def tokens(self, node_type: NodeType) -> Tensor:
        """Gathers the tokens of one type.

        Args:
            node_type: The type.

        Returns:
            Rows of ``x`` in the order of their images or classes, ``[nodes of that type, d]``.
        """
        return self._rows(self.host.mask(node_type).nonzero().view(-1))

    def _rows(self, nodes: Tensor) -> Tensor:
        count = nodes.numel()
        if count and int(nodes[-1]) - (first := int(nodes[0])) == count - 1:
            return self.x.narrow(0, first, count)  # one run needs no copy
        return self.x.index_select(0, upload(nodes, self.x.device))

    def image_features(self, name: str | None = None, role: Role | None = None) -> Tensor:
        """Gathers a feature set.

        Args:
            name: That of ``x_<name>``; by default the global tokens.
            role: Whose rows to take; by default those of all images.

        Returns:
            ``[images, ...]``.
        """
        if name is None:
            if role is None:
                return self._rows(self.host.image_nodes)
            return self.tokens(GLOBAL_TYPES[role])
        if f"x_{name}" not in self:
            raise InputError(f"The episode has no feature set {name!r}.")
        x = self[f"x_{name}"]
        return x if role is None else select(x, via_host(lambda r: r == role, self.image_role))

    def feature_set(self, name: str | None = None) -> tuple[Tensor, Tensor]:
        """Gathers a feature set for the support and for the queries.

        Args:
            name: That of ``x_<name>``; by default the global tokens.

        Returns:
            ``[support images, ...]`` and ``[query images, ...]``.
        """
        return self.image_features(name, Role.SUPPORT), self.image_features(name, Role.QUERY)

    def edge_attributes(self) -> tuple[Tensor, Tensor]:
        """Returns each edge's weight and type, both ``[edges]``.

        Without ``edge_weight``, edges weigh 1. Without ``edge_type``, as after one of PyG's own
        transforms, those within a class subgraph are ``CLASS``, those from the support into a
        query are ``MATCH``, and the rest are ``OTHER``.
        """
        if self.edge_index is None:
            raise InputError("This graph lists no edges. Apply a builder such as KNNEdges.")
        weight, types = self.edge_weight, self.get("edge_type")
        if weight is None:
            weight = self.x.new_ones(self.edge_index.size(1))
        if types is None:
            (source, target), ends = (
                self.subgraph_id[self.edge_index],
                self.node_type[self.edge_index],
            )
            matches = (ends == ends.new_tensor(self.patch_types)[:, None]).all(0)
            types = torch.where(matches, EdgeType.MATCH, EdgeType.OTHER)
            types[(source == target) & (source >= 0)] = EdgeType.CLASS
        for name, values in (("edge_weight", weight), ("edge_type", types)):
            self.check_edge_attribute(name, values)
        return weight, types

    def check_edge_attribute(self, name: str, values: Tensor) -> None:
        """Refuses an attribute that was left behind when ``edge_index`` changed.

        Args:
            name: What to call it.
            values: ``[edges, ...]``.
        """
        if len(values) != self.edge_index.size(1):
            raise InputError(
                f"{name} has {len(values):,} entries for {self.edge_index.size(1):,} edges. After "
                f"changing edge_index, update it too or `del graph.{name}`."
            )

    def lists(self, edge_type: int) -> bool:
        """Tells whether the graph lists the edges of one type.

        Args:
            edge_type: An `EdgeType` or a number of your own.

        Returns:
            True if it has such edges, or had class or match edges that were all dropped.
        """
        if self.edge_index is None:
            return False
        if edge_type in FUSED_TYPES and self.is_listed[:, FUSED_TYPES.index(edge_type)].any():
            return True
        return bool((self.edge_attributes()[1] == edge_type).any())

    def edges(self, edge_type: int) -> tuple[Tensor, Tensor]:
        """Selects the edges of one type.

        Args:
            edge_type: An `EdgeType` or a number of your own.

        Returns:
            Their ``edge_index`` ``[2, edges]`` and weights ``[edges]``.
        """
        weight, types = self.edge_attributes()
        keep = types == edge_type
        return (self.edge_index, weight) if keep.all() else (self.edge_index[:, keep], weight[keep])

    def class_edges(
        self, mask: Tensor, *, cosine: bool = False
    ) -> tuple[Tensor, Tensor | Cliques, Tensor | None]:
        """Gives a layer over the class subgraphs its input, and so picks its route.

        Args:
            mask: The nodes that the layer is for, ``[nodes]``.
            cosine: If True, cliques are weighted 1 + cos.

        Returns:
            ``nodes, edges, edge_weight``. If the graph lists class edges, ``nodes`` also has any
                other node that they touch, and ``edges`` is their ``edge_index`` renumbered to
                ``nodes``. If not, ``edges`` is `Cliques` and ``edge_weight`` is None.
        """
        if not self.lists(EdgeType.CLASS):
            nodes = nonzero(mask)
            x = self.x.index_select(0, nodes) if cosine else None
            return nodes, Cliques(via_host(torch.take, self.subgraph_id, nodes), x), None
        edge_index, edge_weight = self.edges(EdgeType.CLASS)
        mask = mask.index_fill(0, edge_index.flatten(), True)
        return mask.nonzero().view(-1), (mask.cumsum(0) - 1)[edge_index], edge_weight

    def match_edges(self) -> Tensor | None:
        """Returns the ``edge_index`` of the match edges, or None if they are not listed."""
        return self.edges(EdgeType.MATCH)[0] if self.lists(EdgeType.MATCH) else None
