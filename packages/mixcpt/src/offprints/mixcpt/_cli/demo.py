"""A task small enough for a laptop: learn a few pages of a handbook, and keep ordinary English.

All texts are model-written, and all that the handbook names is made up.
"""

from offprints.shared import lm

from .._adapters.scoring import passages
from .._method.arms import LOSSES, MODEL, Task
from .._method.frontier import BY_SOURCE, PLAIN, SWAP, Curve

HANDBOOK = (
    "The Varnholt press has three platens, called the sill, the yoke and the crown. Warm the yoke "
    "to 61 degrees before the sill is loaded. A cold yoke leaves grey bands, known as drossing.",
    "Felt for the Varnholt press is graded from K2 to K9. Grade K4 suits reed paper, and grade K7 "
    "suits flax board. Rinse each felt in alum water after forty sheets, and hang it by the hem.",
    "The tallow pump feeds the crown through a brass quill. If the quill chatters, close the "
    "Ostrey valve by a quarter turn. Never bleed the pump while the amber lamp is lit.",
    "A shift begins with the Pellam test. The operator presses one blank sheet for nine seconds, "
    "and holds it to the north window. Two or more pinholes mean that the sill must be lapped.",
    "Lapping is done with pumice of grade twelve and a walnut block. Work from the hinge towards "
    "the gutter, in strokes of one span. The foreman signs the green ledger when the sill is true.",
    "Spoiled sheets go to the Marrow bin, and are pulped on Thursdays. Sheets with drossing may be "
    "sold as seconds under the Heron mark. Sheets with tallow stains must be burnt in the yard.",
    "In frost, the Ostrey valve is wrapped in hemp and the tallow is thinned with rape oil, one "
    "part to six. The press then runs at half stroke until the yoke gauge shows a steady needle.",
    "Every spring the crown is lifted by the Dunmow hoist and rested on cedar chocks. The fitter "
    "renews the four leather gaskets, and stamps the year on the flange beside the quill.",
)
INSTRUCTIONS = (
    "How do I keep bread fresh for longer?\nStore it in a paper bag at room temperature, and "
    "freeze any slices that you will not eat within three days.",
    "Why is the sky blue?\nThe air scatters blue light from the sun much more than red light, so "
    "blue reaches our eyes from every direction during the day.",
    "Write a short note to thank a colleague.\nThank you for helping me with the report last "
    "week. I could not have finished it on time without your advice.",
    "What does a central bank do?\nIt sets interest rates and looks after a country's currency, "
    "with the aim of keeping prices stable and people in work.",
)
EVERYDAY = (
    "She missed the last train home, so she called her brother and asked whether she could sleep "
    "on his sofa. He said that he would pick her up in twenty minutes.",
    "The city council voted on Tuesday to approve a new budget, which includes more money for "
    "schools and public transport. The mayor said that taxes would not rise this year.",
    "Most of the Earth's surface is covered by water. The oceans absorb heat from the sun and move "
    "it around the planet, which has a large effect on the weather.",
    "The home team scored twice in the second half and won the game in front of a full stadium. "
    "After the match, the coach praised his young players for their hard work.",
    "If you want to learn a new language, try to practise a little every day. Listening to music "
    "and watching films can help you get used to the way people really speak.",
    "The company reported higher profits than expected, and its shares rose by five percent. "
    "Analysts warned, however, that demand could slow down in the coming months.",
    "I have always loved the first days of autumn, when the leaves start to change colour and the "
    "evenings get cooler. It reminds me of going back to school as a child.",
    "Doctors recommend that adults get at least seven hours of sleep a night. People who sleep "
    "less are more likely to have trouble concentrating during the day.",
    "The novel tells the story of a young woman who leaves her village to look for work in the "
    "capital. It was later made into a film, which won several awards.",
    "To reset your password, click the link in the email that we sent you. If you did not receive "
    "a message, check your spam folder or contact our support team.",
    "The war ended after six years, but it took much longer to rebuild the country. Millions of "
    "people had lost their homes, and food remained scarce for a long time.",
    "What do you think about the new restaurant on the corner? We went there last weekend, and the "
    "food was great, although we had to wait almost an hour for a table.",
)
TRAINED = "transformer.h."  # All blocks, but not the embeddings.
EPOCHS = {PLAIN: 4, SWAP: 6, BY_SOURCE: 5}  # With a teacher, the model learns more slowly.


def run_demo(seed: int) -> dict[str, Curve]:
    """Each arm's losses, before training and after each epoch."""
    encode = lm.load_tokenizer(MODEL).encode
    texts = {"domain": passages(HANDBOOK, encode, 64), "general": passages(EVERYDAY, encode, 64)}
    options = {
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-4,
        "lr_scheduler_type": "constant",
        "bf16": False,
        "seed": seed,
    }
    task = Task(HANDBOOK, INSTRUCTIONS, texts, options, trained=TRAINED)
    return {
        name: task.run(name, readings=epochs, num_train_epochs=epochs, **LOSSES[name])
        for name, epochs in EPOCHS.items()
    }
