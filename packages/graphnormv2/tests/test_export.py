"""A swapped model under `torch.export`, and the layer as the `norm` of PyG's stock models."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch_geometric.data import Batch
from torch_geometric.datasets import FakeDataset
from torch_geometric.nn import GIN, GraphSAGE

from offprints.graphnormv2 import AddSpectralBasis, GraphNormV2, swap_norms


@pytest.fixture
def graphs():
    return AddSpectralBasis(k=3).apply_all(FakeDataset(4, avg_num_nodes=20, num_channels=5))


def swapped(kind):
    model = swap_norms(kind(5, 8, 3, 2, norm="graph_norm").eval(), k=3)
    torch.nn.init.normal_(model.norms[0].tau)
    return model


@pytest.mark.parametrize("kind", [GraphSAGE, GIN])
def test_an_exported_model_serves_graphs_of_other_sizes(kind, graphs):
    model, first, auto = swapped(kind), graphs[0], torch.export.Dim.DYNAMIC
    shapes = {"x": {0: auto}, "edge_index": {1: auto}, "basis": {0: auto}}
    # A data set's tensors are views, whose bases torch would record among its guards.
    inputs = (first.x.clone(), first.edge_index.clone()), {"basis": first.basis}
    exported = torch.export.export(model, *inputs, dynamic_shapes=shapes).module()
    for graph in [*graphs, AddSpectralBasis(k=3)(first.subgraph(torch.arange(9)))]:
        expected = model(graph.x, graph.edge_index, basis=graph.basis)
        torch.testing.assert_close(
            exported(graph.x, graph.edge_index, basis=graph.basis), expected, atol=1e-4, rtol=1e-4
        )
    with pytest.raises(ValueError, match="not that of these edges"):
        exported(first.x, first.edge_index[:, first.edge_index.all(0)], basis=first.basis)


def test_a_batch_is_exported_without_our_operator_if_no_layer_checks(graphs):
    model, data = swapped(GraphSAGE), Batch.from_data_list(graphs)
    for layer in model.norms[:2]:
        layer.check = False
    inputs, named = (data.x, data.edge_index), {"batch": data.batch, "batch_size": 4}
    program = torch.export.export(model, inputs, named := named | {"basis": data.basis})
    assert "ops.graphnormv2" not in program.graph_module.code
    found, expected = program.module()(*inputs, **named), model(*inputs, **named)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_copies_export_too_and_other_models_of_the_class_are_untouched(graphs):
    model, graph = swapped(GraphSAGE), graphs[0]
    inputs, named = (graph.x, graph.edge_index), {"basis": graph.basis}
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert isinstance(other, GraphSAGE) and other(*inputs, **named).equal(
            model(*inputs, **named)
        )
        torch.export.export(other, inputs, named)
    with pytest.raises(TypeError, match="basis"):
        GraphSAGE(5, 8, 3)(*inputs, **named)


def test_a_stock_model_takes_the_layer_as_its_norm(graphs):
    data, expected = Batch.from_data_list(graphs), swapped(GraphSAGE)
    model = swap_norms(GraphSAGE(5, 8, 3, 2, norm=GraphNormV2(8, k=3)), k=3)
    model.load_state_dict(expected.state_dict())
    inputs, named = (data.x, data.edge_index), {"batch": data.batch, "basis": data.basis}
    assert model(*inputs, **named).equal(expected(*inputs, **named))


def test_exporting_a_batch_asks_for_its_size(graphs):
    data = Batch.from_data_list(graphs)
    named = {"batch": data.batch, "basis": data.basis}
    with pytest.raises(ValueError, match="Pass `batch_size`"):
        torch.export.export(swapped(GraphSAGE), (data.x, data.edge_index), named)


def test_a_saved_program_loads_after_the_import_that_the_manual_names(graphs, tmp_path):
    inputs = (graphs[0].x.clone(), graphs[0].edge_index.clone()), {"basis": graphs[0].basis}
    torch.export.save(torch.export.export(swapped(GraphSAGE), *inputs), path := tmp_path / "m.pt2")
    code = "from offprints.graphnormv2 import swap_norms\nimport sys, torch\n"
    subprocess.run(
        [sys.executable, "-c", code + "torch.export.load(sys.argv[1])", path], check=True
    )
