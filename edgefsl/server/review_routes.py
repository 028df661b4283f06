"""Routes that list, file and dismiss the items of the review queue."""

from typing import Annotated

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, HTTPException, Query, Request, Response

from edgefsl.api import Recognizer
from edgefsl.server.camera_routes import JpegResponse
from edgefsl.server.edits import add_revert_step
from edgefsl.server.review import ReviewQueue
from edgefsl.server.schemas import Filing, Report, ReviewItem

ViewIndex = Annotated[int, Query(ge=0, description="Less than the item's `views`.")]


def create_review_router(recognizer: Recognizer, review_queue: ReviewQueue) -> APIRouter:
    router = APIRouter(prefix="/api", tags=["teaching"])
    image_limiter = CapacityLimiter(2)  # separate from the default thread pool, which blocked writes can exhaust

    @router.get("/review", name="list_review")
    def list_review_items() -> list[ReviewItem]:
        """List recent unknown and near-threshold crops, or with --detect such tracks, newest first."""
        return review_queue.list_items()

    @router.get("/review/{item_id}/picture", name="get_review_picture", response_class=JpegResponse)
    async def get_review_image(item_id: int, view: ViewIndex = 0) -> Response:
        return JpegResponse(await to_thread.run_sync(review_queue.get_item_image, item_id, view, limiter=image_limiter))

    @router.post("/review/{item_id}", name="file_review")
    def enroll_review_item(request: Request, item_id: int, filing: Filing) -> Report:
        """Enroll the item's crop, or each view of its track."""
        name = filing.get_class_name()
        if filing.existing and name is not None and name not in recognizer.get_current_snapshot().classes:
            raise HTTPException(409, f"class '{name}' has been renamed or deleted. Nothing was enrolled.")
        report, restore_item = review_queue.enroll_item(item_id, name)
        add_revert_step(request, restore_item)
        return Report.build_from_report(report)

    @router.delete("/review/{item_id}", name="dismiss_review", status_code=204)
    async def dismiss_review_item(request: Request, item_id: int) -> None:
        add_revert_step(request, review_queue.dismiss_item(item_id), "Dismissed an item to review")

    return router
