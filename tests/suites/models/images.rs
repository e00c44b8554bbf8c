//! Images that are too large for a provider, or that it refuses.

use image::{GrayImage, Luma};

use super::*;

fn draw(world: &World, name: &str, width: u32, height: u32) {
    GrayImage::from_pixel(width, height, Luma([90])).save(world.workspace().join(name)).unwrap();
}

fn read(name: &str) -> Value {
    call("read", json!({ "path": name }))
}

#[test]
fn large_images_are_scaled_and_every_later_request_has_the_same() {
    let many = ["wide.png", "tall.jpg"].into_iter().chain(["dot.png"; 21]).map(read);
    let provider = Provider::replying([
        Reply::calls(many).thinking("Look."),
        Reply::say("Seen.").thinking("So."),
        Reply::say("Yes."),
    ]);
    let world = World::new().provider(&provider, Api::Messages);
    draw(&world, "wide.png", 2500, 10);
    draw(&world, "tall.jpg", 18, 9000);
    draw(&world, "dot.png", 2000, 1);
    let ran = world.run(&["--attach", "tall.jpg"]).exits(0);
    world.run(&["--thread", &ran.thread()]).exits(0);
    let (requests, last) = (provider.requests(), provider.last());
    let sizes: Vec<_> = last.images().into_iter().map(|image| image_size(image).unwrap()).collect();
    assert_eq!((&sizes[..4], sizes.len()), (&[(4, 2000), (2000, 8), (4, 2000), (2000, 1)][..], 24));
    assert_has(last.results()[0], "has 2500x10 pixels, and is shown at 2000x8");
    assert!(!last.results()[2].contains("shown at"));
    assert!(requests.len() == 3 && requests.windows(2).all(|pair| pair[1].extends(&pair[0])));
}

#[test]
fn only_the_refused_image_is_left_out_and_it_stays_out() {
    for complaint in ["Could not process image", "messages.2.content.1.image.source.base64: bad image"] {
        let provider = Provider::answering(move |request| match request.results().len() {
            0 => Reply::calls(["dot.png", "damaged.png", "dot.png"].map(read)).thinking("One."),
            3 => Reply::calls([read("dot.png")]).thinking("Two."),
            _ if request.images().iter().any(|image| image_size(image).is_none()) => {
                Reply::error(400, "invalid_request_error", complaint)
            }
            _ => Reply::say("Done."),
        });
        let world = World::new().provider(&provider, Api::Messages);
        draw(&world, "dot.png", 9, 9);
        std::fs::write(world.workspace().join("damaged.png"), b"\x89PNG\r\n\x1a\ncut off").unwrap();
        let ran = world.run(&[]).exits(0);
        let omitted = ran.all("context.omitted").remove(0);
        assert_eq!((omitted["images"].as_array().unwrap().len(), &omitted["reasoning"]), (1, &json!([5])));
        world.run(&["--thread", &ran.thread()]).exits(0);
        let requests = provider.requests();
        assert_eq!(
            (requests.len(), requests[4].images().len(), requests[4].thoughts()),
            (5, 3, vec!["One."])
        );
        assert!(requests[4].extends(&requests[3]) && requests[4].results()[1].contains("left out"));
    }
}

#[test]
fn a_model_that_takes_no_images_goes_on_without_them_whatever_the_status() {
    for (refusal, requests) in [
        (Reply::error(404, "", "No endpoints found that support image input"), 3),
        (Reply::error(500, "server_error", "image input is not supported - hint: provide the mmproj"), 3),
        (Reply::say("").then_error("image_parse_error", "You uploaded an unsupported image."), 6),
    ] {
        let provider =
            Provider::answering(move |request| match (request.results().len(), request.images().len()) {
                (0, 0) => Reply::calls(["dot.png"; 8].map(read)),
                (_, 0) => Reply::say("Done."),
                _ => refusal.clone(),
            });
        let world = World::new().provider(&provider, Api::Chat);
        draw(&world, "dot.png", 9, 9);
        let thread = world.run(&[]).exits(0).thread();
        world.run(&["--thread", &thread]).exits(0);
        assert_eq!(provider.count(), requests + 1);
        let [code, message] = failure(world.run(&["--attach", "dot.png"]));
        assert!(code == "provider_refused" && message.contains("images = false"), "{message}");
    }
}

#[test]
fn another_image_goes_when_only_the_tasks_is_suspected() {
    let provider = Provider::answering(|request| match (request.results().len(), request.images().len()) {
        (0, _) => Reply::calls([read("b.png")]),
        (_, 1) => Reply::say("Done."),
        _ => Reply::error(400, "BadRequestError", "At most 1 image(s) may be provided in one request."),
    });
    let world = World::new().provider(&provider, Api::Chat);
    draw(&world, "a.png", 9, 9);
    draw(&world, "b.png", 7, 7);
    world.run(&["--attach", "a.png"]).exits(0);
    assert_eq!((provider.count(), image_size(provider.last().images()[0])), (3, Some((9, 9))));
}

#[test]
fn a_complaint_of_one_unsupported_image_costs_only_that_one() {
    for (complaint, names) in [
        ("image dimensions exceed the maximum supported size", ["odd.png", "dot.png", "dot.png"]),
        ("Animated images are not supported", ["dot.png", "dot.png", "odd.png"]),
        ("messages.2.content.1.image: we do not support images like it", ["dot.png", "odd.png", "dot.png"]),
    ] {
        let provider = Provider::answering(move |request| match request.results().len() {
            0 => Reply::calls(names.map(read)),
            _ if request.images().iter().any(|image| image_size(image) == Some((90, 9))) => {
                Reply::error(400, "invalid_request_error", complaint)
            }
            _ => Reply::say("Done."),
        });
        let world = World::new().provider(&provider, Api::Messages);
        draw(&world, "dot.png", 9, 9);
        draw(&world, "odd.png", 90, 9);
        world.run(&[]).exits(0);
        assert_eq!((provider.count(), provider.last().images().len()), (3, 2), "{complaint}");
    }
}
