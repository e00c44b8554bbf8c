//! A prompt's content blocks as a turn's text and images.

use base64::{Engine, engine::general_purpose::STANDARD};
use turnhost::{Error, Image, Turn};
use turnhost_protocols::acp::schema::{ContentBlock, EmbeddedResourceResource};
use url::Url;

use super::invalid;

pub(super) fn add_to_turn(mut turn: Turn, blocks: Vec<ContentBlock>) -> Result<Turn, Error> {
    // A mention stays in its sentence, and what the client has attached for it comes after the user's words.
    let mut text = String::new();
    let mut attached = String::new();
    for block in blocks {
        match block {
            ContentBlock::Text(block) => append(&mut text, &block.text),
            ContentBlock::Image(block) => turn = turn.image(image(&block.data)?),
            ContentBlock::ResourceLink(link) => append(&mut text, &path_or_uri(&link.uri)),
            ContentBlock::Resource(block) => match block.resource {
                EmbeddedResourceResource::TextResourceContents(resource) => {
                    let location = path_or_uri(&resource.uri);
                    append(&mut text, &location);
                    attached += &crate::parse::attachment(&location, &resource.text);
                }
                EmbeddedResourceResource::BlobResourceContents(resource) => {
                    turn = turn.image(image(&resource.blob)?)
                }
                _ => return Err(unsupported()),
            },
            _ => return Err(unsupported()),
        }
    }
    Ok(turn.prompt(text + &attached))
}

/// Keeps blocks from running together.
fn append(text: &mut String, more: &str) {
    if !(text.is_empty() || text.ends_with(char::is_whitespace) || more.starts_with(char::is_whitespace)) {
        text.push('\n');
    }
    text.push_str(more);
}

/// A file's path, which tools take, or else the address as it is.
fn path_or_uri(uri: &str) -> String {
    let whole_file = Url::parse(uri).ok().filter(|url| url.scheme() == "file" && url.fragment().is_none());
    whole_file
        .and_then(|url| url.to_file_path().ok())
        .map_or_else(|| uri.to_owned(), |path| path.display().to_string())
}

fn image(base64: &str) -> Result<Image, Error> {
    Image::from_bytes(
        &STANDARD.decode(base64).map_err(|error| invalid(format!("an attachment is not base64: {error}")))?,
    )
}

fn unsupported() -> Error {
    invalid("a prompt can hold text, images, links and text files; leave the rest out")
}
