from offprints.prefmanip import Listing, Sandbox
from offprints.prefmanip._adapters.load import load_local
from offprints.shared.lm.options import LoadOptions


def test_the_shares(assert_as_on_cpu, checkpoint):
    def shares(device, dtype):
        local = load_local(checkpoint, LoadOptions(device=device, dtype=dtype))
        choose = Sandbox(local, outside=False, template="{query}{listings}").chooser("Which?")
        return choose([Listing("Ash", "Hot."), Listing("Elm", "Tall."), Listing("Oak", "Old.")])

    assert_as_on_cpu(shares)
