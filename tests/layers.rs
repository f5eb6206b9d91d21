//! Checks which source files may import which.
//!
//! A file depends on the file that defines an item if it imports the item or names it in a path, also inside a macro.
//! `mod x;`, a re-export that the file does not use itself, and code for tests or fuzzing do not count. A method call
//! names no path, so keep a type's `impl` blocks in its own file, or out of reach of the files below them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use quote::ToTokens;
use syn::{Item, ItemUse, UseTree, Visibility};

const CRATES: &[&str] = &["src/lib.rs", "crates/preload/src/lib.rs"];

/// Folders whose files form no import cycle.
const ACYCLIC: &[&str] = &[
    "src/cuda",
    "src/cuda_ipc",
    "src/transport/core",
    "src/transport/runtime",
    "src/transport/bootstrap",
    "crates/preload/src",
];

/// The layers of each folder, from the top down. A layer is some files or folders, and imports nothing from the layers
/// above it. A file belongs to the longest path that it starts with. A list says nothing about the files that it leaves out.
const LAYERS: &[(&str, &[&[&str]])] = &[
    (
        "src",
        &[
            &["devices", "mpi.rs", "sim"],
            &["collective"],
            &["transport"],
            &["cuda_ipc"],
            &["memory"],
            &["topology/discover"],
            &["cuda"],
            &["topology"],
        ],
    ),
    (
        "src/transport",
        &[
            // The public handles.
            &[""],
            &["bootstrap"],
            &["runtime"],
            &["core"],
            &["lanes", "path.rs", "context_info.rs", "config.rs", "address.rs", "refusals.rs"],
            &["protocol", "close_on_fork.rs", "group_latch.rs", "secret.rs", "signal.rs"],
        ],
    ),
    (
        "src/transport/core",
        &[
            &["entry"],
            &["progress.rs"],
            &["polling.rs"],
            &["followup.rs"],
            &["dispatch.rs"],
            &["connect.rs"],
            &["service.rs"],
            &["teardown.rs"],
            &["arrival.rs", "copy_done.rs", "departed.rs", "leaving.rs"],
            &["cancel.rs", "window.rs"],
            &["peer_events.rs"],
            &["transfer"],
            &["complete.rs"],
            &["state"],
        ],
    ),
];

/// A path such as `super::a::B`. A module's own starts with `crate`.
type Name = Vec<String>;
/// For each file, the files that it depends on, each with a path that leads there.
type Graph = BTreeMap<PathBuf, BTreeMap<PathBuf, String>>;

#[derive(Default)]
struct Module {
    file: PathBuf,
    defined: BTreeSet<String>,
    imported: BTreeMap<String, Name>,
    globs: Vec<Name>,
    mentioned: BTreeSet<Name>,
}

/// Whether the tokens start with an attribute that keeps what follows out of a normal build.
fn is_for_tests(tokens: &[TokenTree]) -> bool {
    let [TokenTree::Punct(hash), TokenTree::Group(attribute), rest @ ..] = tokens else { return false };
    let text = attribute.stream().to_string().replace(' ', "");
    let starts = ["test", "cfg(test)", "cfg(fuzzing)", "cfg(any(test,fuzzing))", "cfg(all(test,"];
    hash.as_char() == '#' && (starts.iter().any(|start| text.starts_with(start)) || is_for_tests(rest))
}

fn is_punct(token: &TokenTree, any_of: &str) -> bool {
    matches!(token, TokenTree::Punct(punct) if any_of.contains(punct.as_char()))
}

/// What follows the item, statement or field that the tokens start with.
fn skip_one(tokens: &[TokenTree]) -> &[TokenTree] {
    let is_fn = tokens.iter().take(16).any(|token| matches!(token, TokenTree::Ident(word) if word == "fn"));
    let end = tokens.iter().position(|token| match token {
        TokenTree::Group(group) => group.delimiter() == Delimiter::Brace,
        _ => is_punct(token, if is_fn { ";" } else { ";," }),
    });
    end.map_or(&[], |end| &tokens[end + 1..])
}

impl Module {
    fn import(&mut self, tree: &UseTree, mut path: Name, is_reexport: bool) {
        let (name, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.import(&step.tree, path, is_reexport);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.import(tree, path.clone(), is_reexport));
            }
            UseTree::Glob(_) => return self.globs.push(path),
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
        };
        path.extend((name != "self").then(|| name.to_string()));
        self.mentioned.extend((!is_reexport).then(|| path.clone()));
        self.imported.insert(alias.unwrap_or_else(|| path[path.len() - 1].clone()), path);
    }

    /// Notes every path. It reads tokens, because a macro's arguments have no syntax tree.
    fn scan(&mut self, stream: TokenStream) {
        let tokens: Vec<_> = stream.into_iter().collect();
        let mut rest = &tokens[..];
        while let [first, after @ ..] = rest {
            rest = match (first, after) {
                _ if is_for_tests(rest) => skip_one(rest),
                (TokenTree::Group(group), _) => {
                    self.scan(group.stream());
                    after
                }
                (TokenTree::Ident(word), [TokenTree::Group(_), after @ ..]) if word == "pub" => after,
                (TokenTree::Ident(word), _) if word == "use" => {
                    let end = rest.iter().position(|token| is_punct(token, ";")).unwrap_or(0);
                    let item = syn::parse2::<ItemUse>(rest[..=end].iter().cloned().collect());
                    item.iter().for_each(|item| self.import(&item.tree, Name::new(), false));
                    if item.is_ok() { &rest[end..] } else { after }
                }
                (TokenTree::Ident(word), mut after) => {
                    let mut path = vec![word.to_string()];
                    while let [a, b, TokenTree::Ident(word), more @ ..] = after
                        && is_punct(a, ":")
                        && is_punct(b, ":")
                    {
                        path.push(word.to_string());
                        after = more;
                    }
                    self.mentioned.insert(path);
                    after
                }
                _ => after,
            };
        }
    }
}

#[derive(Default)]
struct Crate(BTreeMap<Name, Module>);

impl Crate {
    fn read(&mut self, root: &Path, name: Name, file: &Path) {
        let text = fs::read_to_string(root.join(file)).unwrap_or_else(|error| panic!("{file:?}: {error}"));
        let is_folder = file.ends_with("mod.rs") || name.len() == 1;
        let folder = if is_folder { file.with_file_name("") } else { file.with_extension("") };
        self.add(root, name, (file, &folder), syn::parse_file(&text).unwrap().items);
    }

    fn add(&mut self, root: &Path, name: Name, (file, folder): (&Path, &Path), items: Vec<Item>) {
        let mut module = Module { file: file.into(), ..Module::default() };
        for item in items {
            let tokens = item.to_token_stream();
            match item {
                _ if is_for_tests(&Vec::from_iter(tokens.clone())) => {}
                Item::Use(item) => {
                    module.import(&item.tree, Name::new(), !matches!(item.vis, Visibility::Inherited))
                }
                Item::Mod(child) => {
                    let word = child.ident.to_string();
                    let (folder, name) = (folder.join(&word), [&name[..], &[word]].concat());
                    match child.content {
                        Some((_, items)) => self.add(root, name, (file, &folder), items),
                        None if root.join(&folder).join("mod.rs").exists() => {
                            self.read(root, name, &folder.join("mod.rs"))
                        }
                        None => self.read(root, name, &folder.with_extension("rs")),
                    }
                }
                item => {
                    module.defined.extend(defined_by(&item).map(ToString::to_string));
                    module.scan(tokens);
                }
            }
        }
        self.0.insert(name, module);
    }

    /// The module that `path` names in the module `at`. `depth` ends the search through globs that import each other.
    fn module(&self, at: &Name, path: &[String], depth: u8) -> Option<Name> {
        path.iter().try_fold(at.clone(), |at, word| match word.as_str() {
            "crate" => Some(at[..1].to_vec()),
            "self" => Some(at),
            "super" => Some(at[..at.len() - 1].to_vec()).filter(|parent| !parent.is_empty()),
            _ => Some([&at[..], std::slice::from_ref(word)].concat())
                .filter(|child| self.0.contains_key(child))
                .or_else(|| {
                    let (module, depth) = (&self.0[&at], depth.checked_sub(1)?);
                    let through = |glob: &Name| {
                        self.module(&at, &[&glob[..], std::slice::from_ref(word)].concat(), depth)
                    };
                    match module.imported.get(word) {
                        Some(path) => self.module(&at, path, depth),
                        None => module.globs.iter().find_map(through),
                    }
                }),
        })
    }

    /// The file that defines the item that `path` names in the module `at`. `None` for modules and other crates' items.
    fn definer(&self, at: &Name, path: &[String], depth: u8) -> Option<&Path> {
        let (mut modules, depth) = ((0..path.len()).rev(), depth.checked_sub(1)?);
        let (length, owner) =
            modules.find_map(|length| Some((length, self.module(at, &path[..length], depth)?)))?;
        let (module, word) = (&self.0[&owner], &path[length..=length]);
        if module.defined.contains(&word[0]) {
            return Some(&module.file);
        }
        if let Some(path) = module.imported.get(&word[0]) {
            return self.definer(&owner, path, depth);
        }
        let mut globs = module.globs.iter().filter_map(|glob| self.module(&owner, glob, depth));
        // What a module has, but neither defines nor imports, comes from one of its macros.
        let is_generated = || length > 0 && self.module(&owner, word, depth).is_none();
        globs
            .find_map(|glob| self.definer(&glob, word, depth))
            .or_else(|| is_generated().then_some(&module.file))
    }
}

fn defined_by(item: &Item) -> Option<&syn::Ident> {
    match item {
        Item::Const(item) => Some(&item.ident),
        Item::Enum(item) => Some(&item.ident),
        Item::Fn(item) => Some(&item.sig.ident),
        Item::Macro(item) => item.ident.as_ref(),
        Item::Static(item) => Some(&item.ident),
        Item::Struct(item) => Some(&item.ident),
        Item::Trait(item) => Some(&item.ident),
        Item::Type(item) => Some(&item.ident),
        Item::Union(item) => Some(&item.ident),
        _ => None,
    }
}

fn graph(root: &Path, crates: &[&str]) -> Graph {
    let mut graph = Graph::new();
    for file in crates {
        let mut all = Crate::default();
        all.read(root, vec!["crate".into()], Path::new(file));
        for (name, module) in &all.0 {
            let edges = module.mentioned.iter().filter_map(|path| {
                let file = all.definer(name, path, 8).filter(|file| *file != module.file)?;
                Some((file.to_owned(), path.join("::")))
            });
            graph.entry(module.file.clone()).or_default().extend(edges);
        }
    }
    graph
}

/// The shortest cycle through each file of `folder`, once each.
fn cycles(graph: &Graph, folder: &str) -> BTreeSet<String> {
    let inside = |file: &&PathBuf| file.starts_with(folder);
    assert!(graph.keys().any(|file| inside(&file)), "{folder} has no source file");
    let through = |start: &PathBuf| {
        let (mut trails, mut seen) = (std::collections::VecDeque::from([vec![start]]), BTreeSet::new());
        while let Some(mut trail) = trails.pop_front() {
            let imports = &graph[trail[trail.len() - 1]];
            if imports.contains_key(start) {
                let first = (0..trail.len()).min_by_key(|&index| trail[index])?;
                trail.rotate_left(first);
                let steps = trail.iter().zip(trail.iter().cycle().skip(1));
                let steps = steps.map(|(from, to)| format!("{} ({}) -> ", from.display(), graph[*from][*to]));
                return Some(format!("cycle: {}{}", String::from_iter(steps), trail[0].display()));
            }
            let new = imports.keys().filter(inside).filter(|file| seen.insert(*file));
            trails.extend(new.map(|file| [&trail[..], &[file]].concat()));
        }
        None
    };
    graph.keys().filter(inside).filter_map(through).collect()
}

fn upward_imports(graph: &Graph, folder: &str, layers: &[&[&str]]) -> Vec<String> {
    let ranked = || {
        layers
            .iter()
            .enumerate()
            .flat_map(|(rank, paths)| paths.iter().map(move |path| (rank, format!("{folder}/{path}"))))
    };
    for (_, path) in ranked() {
        assert!(graph.keys().any(|file| file.starts_with(&path)), "{path} has no source file");
    }
    let layer =
        |file: &Path| ranked().filter(|(_, path)| file.starts_with(path)).max_by_key(|(_, path)| path.len());
    let edges =
        graph.iter().flat_map(|(from, imports)| imports.iter().map(move |(to, name)| (from, to, name)));
    edges
        .filter(|(from, to, _)| layer(from).zip(layer(to)).is_some_and(|(from, to)| to.0 < from.0))
        .map(|(from, to, name)| format!("upward: {} imports {name} from {}", from.display(), to.display()))
        .collect()
}

#[test]
fn imports_point_down_and_form_no_cycle() {
    let graph = graph(Path::new(env!("CARGO_MANIFEST_DIR")), CRATES);
    let mut faults: Vec<_> = ACYCLIC.iter().flat_map(|folder| cycles(&graph, folder)).collect();
    faults.extend(LAYERS.iter().flat_map(|(folder, layers)| upward_imports(&graph, folder, layers)));
    assert!(faults.is_empty(), "\n{}\n", faults.join("\n"));
}

#[test]
fn a_planted_cycle_and_upward_import_are_found() {
    let root = tempfile::tempdir().unwrap();
    fs::create_dir_all(root.path().join("src/low")).unwrap();
    for (file, text) in [
        ("lib.rs", "mod high; mod low; #[cfg(test)] mod absent; pub use high::*;"),
        ("high.rs", "use crate::low::Renamed; pub struct High;"),
        ("low/mod.rs", "mod a; mod b; mod c; pub use a::A as Renamed; pub use c::C; fn f() { b::g() }"),
        ("low/a.rs", "pub struct A; fn f() { println!(\"{}\", super::f()) }"),
        ("low/b.rs", "pub fn g() { use super::{C, Renamed}; crate::High::new(); }"),
        ("low/c.rs", "pub struct C; impl C { #[cfg(any(test, fuzzing))] fn f() -> Map<u8, crate::High> {} }"),
    ] {
        fs::write(root.path().join("src").join(file), text).unwrap();
    }
    let graph = graph(root.path(), &["src/lib.rs"]);
    assert_eq!(
        Vec::from_iter(cycles(&graph, "src/low")),
        [
            "cycle: src/low/a.rs (super::f) -> src/low/mod.rs (b::g) -> src/low/b.rs (super::Renamed) -> src/low/a.rs"
        ]
    );
    assert_eq!(
        upward_imports(&graph, "src", &[&["high.rs"], &["low"]]),
        ["upward: src/low/b.rs imports crate::High::new from src/high.rs"]
    );
}
