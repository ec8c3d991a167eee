"""A search service with a collection for each tenant, all in one file that every worker shares.

    pip install "hei-store[onnx]" fastapi uvicorn
    uvicorn --app-dir examples tenants_api:app --workers 4

The store is tenants.hei in the working directory. A real service takes the tenant from its
authentication, and never from the path as this one does.
"""

from functools import lru_cache

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from hei_store import Collection, InputError, NotFoundError
from hei_store.local_model import LocalModel

app = FastAPI()
embedder = LocalModel().embedder


class Document(BaseModel):
    chunks: list[str]


@lru_cache(maxsize=10_000)
def collection_of(tenant: str, create: bool) -> Collection:
    """Handles are cheap, and one that is evicted closes once its last request has finished."""
    try:
        return Collection("tenants.hei", tenant, embedder=embedder, create=create)
    except NotFoundError:
        raise HTTPException(404, f"{tenant} has no documents.") from None


@app.exception_handler(InputError)
def refuse(_: Request, error: InputError) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 422)


# FastAPI runs these on its threads, since they are not async.
@app.put("/{tenant}/documents/{name}")
def put_document(tenant: str, name: str, document: Document) -> None:
    ids = [f"{name}#{n}" for n in range(len(document.chunks))]
    vectors = embedder.embed_passages(document.chunks) if ids else []
    collection_of(tenant, True).replace_source(name, ids, vectors, document.chunks)


@app.get("/{tenant}/search")
def search(tenant: str, question: str, k: int = 4) -> list[dict]:
    hits = collection_of(tenant, False).search(embedder.embed_query(question), k, text=question)
    return [{"document": hit.source, "text": hit.text, "score": hit.score} for hit in hits]
