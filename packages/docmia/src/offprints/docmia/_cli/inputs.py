"""Read the pool of documents that the flags name."""

from dataclasses import replace

from offprints.shared.errors import InputError

from .._adapters.document_files import read_documents
from .._adapters.documents import Document, as_pool
from .options import PoolFlags


def read_pool(flags: PoolFlags, *, needs_labels: bool, needs_predictions: bool) -> list[Document]:
    """Read and check all documents, before any model is loaded."""
    files = [(flags.data, None), (flags.members, True), (flags.non_members, False)]
    files = [(path, label) for path, label in files if path]
    if not files:
        raise InputError("There are no documents. Give --data, or --members and --non-members.")
    with_paths = [
        (path, document)
        for path, label in files
        for document in _limited(
            read_documents(
                path,
                images=flags.images,
                member=label,
                limit=None if label is None else flags.limit,
            ),
            flags.limit,
        )
    ]
    documents = [document for _, document in with_paths]
    # Two files may use the same name, such as 1.png, for different images.
    if len({document.name for document in documents}) < len(documents):
        documents = [
            replace(document, name=f"{path}: {document.name}") for path, document in with_paths
        ]
    if needs_labels and not {True, False} <= {document.member for document in documents}:
        raise InputError(
            "--max-auroc needs both members and non-members. Add the column member, or give "
            "--members and --non-members."
        )
    if needs_predictions:
        for path, document in with_paths:
            for question in document.questions:
                if question.prediction is None:
                    raise InputError(
                        f"{path}: {question.text!r:.60} about {document.name} has no prediction. "
                        "Put the black box's answers into that column."
                    )
    return as_pool(documents)


def _limited(documents: list[Document], limit: int | None) -> list[Document]:
    """The first `limit` documents of each label, in their order."""
    kept = set()
    for label in (True, False, None):
        kept.update([document.name for document in documents if document.member is label][:limit])
    return [document for document in documents if document.name in kept]
