//! Reading the manual's pages.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

pub static ROOT: LazyLock<PathBuf> = LazyLock::new(|| env!("CARGO_MANIFEST_DIR").into());

#[derive(Default)]
pub struct Page {
    pub path: PathBuf,
    /// Each with its language.
    pub blocks: Vec<(String, String)>,
    pub links: Vec<String>,
    /// Of the headings, as GitHub spells them.
    pub anchors: Vec<String>,
}

impl Page {
    pub fn read(path: PathBuf) -> Self {
        let markdown = std::fs::read_to_string(&path).unwrap();
        let (mut page, mut language, mut text) =
            (Self { path, ..Self::default() }, String::new(), String::new());
        for event in Parser::new_ext(&markdown, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string())
                }
                Event::Start(Tag::Heading { .. }) => text.clear(),
                Event::Start(Tag::CodeBlock(kind)) => {
                    language = if let CodeBlockKind::Fenced(name) = kind {
                        name.into_string()
                    } else {
                        String::new()
                    };
                    text.clear();
                }
                Event::Text(part) | Event::Code(part) => text.push_str(&part),
                Event::End(TagEnd::CodeBlock) => page.blocks.push((language.clone(), text.clone())),
                Event::End(TagEnd::Heading(_)) => {
                    text.retain(|c| c.is_alphanumeric() || " -_".contains(c));
                    page.anchors.push(text.to_lowercase().replace(' ', "-"));
                }
                _ => {}
            }
        }
        page
    }
}

pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

pub fn pages() -> Vec<Page> {
    let at_root = ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"].map(|name| ROOT.join(name));
    let files = at_root.into_iter().chain(files_in(&ROOT.join("docs")));
    files.filter(|file| file.extension().is_some_and(|ending| ending == "md")).map(Page::read).collect()
}
