//! Scales down what a provider would refuse. The journal keeps the original, and each request gets the same copy.

use std::{
    collections::HashMap,
    fmt::Write,
    io::Cursor,
    sync::{Arc, Mutex, PoisonError},
};

use image::{DynamicImage, ImageDecoder, ImageFormat, codecs::jpeg::JpegEncoder};
use tokio::sync::Semaphore;
use turnhost_contracts::{Image, Message};

use super::{DECODED_BYTES_MAX, dimensions, reader};
use crate::thread_pool;

/// Groq's limit, which is the lowest. Anthropic's is 5 MB.
const BASE64_BYTES_MAX: usize = 4_000_000;
const JPEG_QUALITY: u8 = 85;

/// Bounds the memory that all runs together use for decoding.
static DECODERS: Semaphore = Semaphore::const_new(2);

/// The messages with images of a run's latest request, by address, each with what is sent in its place.
/// Holding the original keeps its address from being used again.
#[derive(Default)]
pub(in crate::model) struct ScaledImages(Mutex<HashMap<usize, [Arc<Message>; 2]>>);

impl ScaledImages {
    /// `messages` with no image's side over `side_max` pixels, unless they have no images.
    pub(in crate::model) async fn fit(
        &self,
        messages: &[Arc<Message>],
        side_max: u32,
    ) -> Option<Vec<Arc<Message>>> {
        messages.iter().find(|message| !message.images().is_empty())?;
        let earlier = std::mem::take(&mut *self.0.lock().unwrap_or_else(PoisonError::into_inner));
        let (mut fitted, mut kept) = (messages.to_vec(), HashMap::new());
        for message in fitted.iter_mut().filter(|message| !message.images().is_empty()) {
            let (address, original) = (Arc::as_ptr(message).addr(), message.clone());
            let scaled = match earlier.get(&address) {
                Some([_, scaled]) => Some(scaled.clone()),
                None => decoding(move || scale_message(&original, side_max)).await.flatten(),
            };
            let scaled = scaled.unwrap_or_else(|| message.clone());
            kept.insert(address, [std::mem::replace(message, scaled.clone()), scaled]);
        }
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = kept;
        Some(fitted)
    }
}

/// Does `work` away from the threads that drive runs. It gives nothing if a decoder panics.
pub(super) async fn decoding<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let permit = DECODERS.acquire().await.ok()?;
    let work = move || {
        let _permit = permit;
        work()
    };
    thread_pool::spawn(work).await.ok()
}

/// A copy with its large images scaled down, if it has any. One that cannot be decoded is left for the provider to judge.
fn scale_message(message: &Message, side_max: u32) -> Option<Arc<Message>> {
    let mut copy = None;
    for (index, image) in message.images().iter().enumerate() {
        let is_large = |(width, height): &(u32, u32)| {
            *width.max(height) > side_max || image.base64.len() > BASE64_BYTES_MAX
        };
        let Some((scaled, note)) = dimensions(image).filter(is_large).and_then(|_| scale(image, side_max))
        else {
            continue;
        };
        let (text, images) = copy.get_or_insert_with(|| message.clone()).parts_mut()?;
        images[index] = scaled;
        let _ = write!(text, "\n[Image {} {note}.]", index + 1);
    }
    copy.map(Arc::new)
}

/// The smaller image, and what to tell the model of it.
fn scale(image: &Image, side_max: u32) -> Option<(Image, String)> {
    let mut decoder =
        reader(image)?.into_decoder().ok().filter(|it| it.total_bytes() <= DECODED_BYTES_MAX)?;
    let orientation = decoder.orientation().ok();
    let mut original = DynamicImage::from_decoder(decoder).ok()?;
    // The copy has no metadata to say which way is up.
    orientation.into_iter().for_each(|orientation| original.apply_orientation(orientation));
    let (width, height) = (original.width(), original.height());
    let mut side = side_max.min(width.max(height));
    let mut is_lossless = image.media_type != "image/jpeg";
    while side > 0 {
        let smaller = original.thumbnail(side, side);
        let scaled = Image::from_bytes(&encode(&smaller, is_lossless)?).ok()?;
        if scaled.base64.len() <= BASE64_BYTES_MAX {
            let shown = format!("{}x{}", smaller.width(), smaller.height());
            return Some((scaled, format!("has {width}x{height} pixels, and is shown at {shown}")));
        }
        if !std::mem::take(&mut is_lossless) {
            side = side / 4 * 3;
        }
    }
    None
}

fn encode(image: &DynamicImage, is_lossless: bool) -> Option<Vec<u8>> {
    let mut file = Cursor::new(Vec::new());
    let written = if is_lossless {
        image.write_to(&mut file, ImageFormat::Png)
    } else {
        image.to_rgb8().write_with_encoder(JpegEncoder::new_with_quality(&mut file, JPEG_QUALITY))
    };
    written.ok().map(|()| file.into_inner())
}
