"""The transformers that --backbone can name, and their usual checkpoints. Never loads torch."""

SIGLIP, DINOV2, BLIP, CLIP = "siglip", "dinov2", "blip-vqa", "clip"
NAMED = (BLIP, CLIP, DINOV2, SIGLIP)

DEFAULT_SOURCES = {
    SIGLIP: "google/siglip2-base-patch16-224",
    DINOV2: "facebook/dinov2-base",
    BLIP: "Salesforce/blip-vqa-base",
}
