//! Finds the images that a provider refused, from the little that it says.

use std::sync::Arc;

use turnhost_contracts::Message;

use super::{dimensions, reader, scale::decoding};
use crate::model::{body::turns, report::number_after};

/// How providers say that a model takes no images. One that is missing here costs only a few more tries.
const NO_IMAGES_PHRASES: &[&str] = &[
    "support image",
    "support vision",
    "image input is not",
    "image inputs are not",
    "image input modality",
    "required for image input",
    "only supported by certain models",
    "not supported by this model",
    "not supported for this model",
    "at most 0 image",
    "unknown variant `image",
    "not a multimodal",
    "support multimodal",
    "mmproj",
];
/// With these, even such a phrase is about some images only.
const PARTICULARS: &[&str] =
    &["animated", " format", "mime", "media_type", "up to", "pixels", "dimension", " size", "larger"];

/// Whether `complaint`, in lower case, is about any image and not about one of them.
pub(in crate::model) fn takes_no_images(complaint: &str) -> bool {
    let mentions = |words: &[&str]| words.iter().any(|word| complaint.contains(word));
    mentions(NO_IMAGES_PHRASES) && !mentions(PARTICULARS)
}

/// The indexes of the messages whose images `complaint`, in lower case, is most likely about.
pub(in crate::model) async fn suspects(messages: &[Arc<Message>], complaint: String) -> Vec<usize> {
    let messages = messages.to_vec();
    decoding(move || find(&messages, &complaint)).await.unwrap_or_default()
}

fn find(messages: &[Arc<Message>], complaint: &str) -> Vec<usize> {
    let mentions = |words: &[&str]| words.iter().any(|word| complaint.contains(word));
    let mut all: Vec<_> = (0..messages.len()).filter(|index| !messages[*index].images().is_empty()).collect();
    let is_any = takes_no_images(complaint);
    if !is_any
        && mentions(&[
            "too many",
            "too much",
            "number of images",
            "at most",
            "images per",
            "only supports one",
        ])
    {
        all.truncate(all.len().div_ceil(2));
        return all;
    }
    if let Some(named) = named_by_path(messages, complaint) {
        return vec![named];
    }
    if is_any {
        return all;
    }
    let images = |index: &usize| messages[*index].images().iter();
    let is_damaged = |index: &usize| images(index).any(|it| reader(it).is_none_or(|it| it.decode().is_err()));
    let damaged: Vec<_> = all.iter().copied().filter(is_damaged).collect();
    let sides = |index: &usize| images(index).filter_map(dimensions).flat_map(<[u32; 2]>::from);
    let all = all.into_iter();
    let likeliest = if mentions(&["too small", "minimum", "at least 2"]) {
        all.min_by_key(|index| sides(index).min())
    } else if mentions(&["dimension", "pixels", "width", "height", "resolution"]) {
        all.max_by_key(|index| sides(index).max())
    } else if mentions(&["too large", "bytes", "exceed", "file size"]) {
        all.max_by_key(|index| images(index).map(|image| image.base64.len()).max())
    } else if damaged.is_empty() {
        all.max()
    } else {
        return damaged;
    };
    Vec::from_iter(likeliest)
}

/// Anthropic names a block, as in `messages.4.content.1.image`. There, a turn is one message.
fn named_by_path(messages: &[Arc<Message>], complaint: &str) -> Option<usize> {
    let turn = number_after(complaint, "messages.")? as usize;
    let mut block = number_after(complaint, ".content.")? as usize;
    let first: usize = turns(messages).take(turn).map(<[_]>::len).sum();
    let index = turns(messages).nth(turn)?.iter().position(|message| {
        let blocks = if let Message::Tool(_) = **message { 1 } else { 1 + message.images().len() };
        block.checked_sub(blocks).inspect(|rest| block = *rest).is_none()
    })?;
    Some(first + index).filter(|index| !messages[*index].images().is_empty())
}
