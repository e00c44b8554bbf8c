//! Images in a request: making them fit a provider's limits, and finding the one that it refused.

mod blame;
mod scale;

use std::io::Cursor;

use base64::{Engine, engine::general_purpose::STANDARD};
pub(super) use blame::{suspects, takes_no_images};
use image::{ImageReader, Limits};
pub(super) use scale::ScaledImages;
use turnhost_contracts::Image;

/// A small file can claim any size.
const DECODED_BYTES_MAX: u64 = 256 * 1024 * 1024;

fn reader(image: &Image) -> Option<ImageReader<Cursor<Vec<u8>>>> {
    let file = Cursor::new(STANDARD.decode(&image.base64).ok()?);
    let mut reader = ImageReader::new(file).with_guessed_format().ok()?;
    let mut limits = Limits::default();
    limits.max_alloc = Some(DECODED_BYTES_MAX);
    reader.limits(limits);
    Some(reader)
}

/// The width and the height in pixels.
fn dimensions(image: &Image) -> Option<(u32, u32)> {
    reader(image)?.into_dimensions().ok()
}
