"""The last step: the report, card and companions are written, and the release goes to the hub."""

from ggufsmith.pipeline.releasing.companions import ship_licence, ship_texts
from ggufsmith.pipeline.releasing.description import concluded
from ggufsmith.pipeline.releasing.plan import Plan
from ggufsmith.publishing.documents import renew_documents
from ggufsmith.publishing.folder import Folder
from ggufsmith.publishing.upload import upload


def publish(plan: Plan, folder: Folder, repo: str | None, public: bool) -> None:
    """The folder is complete before the upload, which may fail."""
    folder.save(concluded(plan, folder.record))
    ship_texts(plan, folder)
    ship_licence(plan, folder)
    renew_documents(folder)
    if repo:
        upload(folder, repo, public)
