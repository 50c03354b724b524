// Makes a file into an image that is small enough to send and to keep.

/** As many as the server gives a model by default. A 1080p screenshot keeps its size. */
const MAX_PIXELS = 2 ** 21;
const MAX_PNG_LENGTH = 1_000_000;
const JPEG_QUALITY = 0.9;

/**
 * Drawing it anew also turns it upright, and drops its metadata, such as where a photo was taken.
 * @param {File} file
 * @returns {Promise<string>} A data URL. Rejects if the browser cannot read the file as an image.
 */
export async function prepareImage(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, Math.sqrt(MAX_PIXELS / (bitmap.width * bitmap.height)));
  const canvas = document.createElement("canvas");
  canvas.width = Math.max(1, Math.floor(bitmap.width * scale));
  canvas.height = Math.max(1, Math.floor(bitmap.height * scale));
  const context = canvas.getContext("2d");
  if (!context) throw new Error("the browser has no canvas");
  context.fillStyle = "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  bitmap.close();

  // PNG keeps the text of a screenshot sharp.
  const lossless = file.type === "image/jpeg" ? null : canvas.toDataURL("image/png");
  const url = lossless && lossless.length <= MAX_PNG_LENGTH ? lossless : canvas.toDataURL("image/jpeg", JPEG_QUALITY);
  if (!url.startsWith("data:image/")) throw new Error("the image is too long for a canvas");
  return url;
}
