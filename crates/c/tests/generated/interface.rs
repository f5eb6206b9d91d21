//! The interface as a list of facts that a compiled program depends on, each with the API version that brought it.

use std::collections::{BTreeMap, HashMap};

use cbindgen::ir::{Field, ItemContainer, Literal, Type};
use cbindgen::{Bindings, Config};

const VERSION: &str = "GPULANE_API_VERSION";

pub fn c_type(ty: &Type) -> String {
    match ty {
        Type::Primitive(primitive) => {
            primitive.to_repr_c(&Config { usize_is_size_t: true, ..Config::default() }).into()
        }
        Type::Path(path) => path.export_name().into(),
        Type::Ptr { ty, is_const, .. } => format!("{}{}*", c_type(ty), if *is_const { " const" } else { "" }),
        Type::Array(ty, len) => format!("{}[{}]", c_type(ty), len.as_str()),
        Type::FuncPtr { ret, args, .. } => {
            format!(
                "{}(*)({})",
                c_type(ret),
                Vec::from_iter(args.iter().map(|arg| c_type(&arg.1))).join(", ")
            )
        }
    }
}

pub fn literal(value: &Literal) -> String {
    match value {
        Literal::Expr(text) => text.clone(),
        Literal::PostfixUnaryOp { op, value } => format!("{op}{}", literal(value)),
        other => panic!("{other:?} is not a plain number"),
    }
}

/// Each field's offset, and the struct's size, on a 64-bit machine.
pub fn offsets(fields: &[Field]) -> (Vec<usize>, usize) {
    fn size_and_alignment(ty: &Type) -> (usize, usize) {
        let size = match (ty, &*c_type(ty)) {
            (Type::Array(item, len), _) => {
                let size = size_and_alignment(item).0;
                return (size * len.as_str().parse::<usize>().unwrap(), size);
            }
            (_, "char" | "uint8_t") => 1,
            (Type::Path(_), _) | (_, "int" | "uint32_t") => 4,
            _ => 8,
        };
        (size, size)
    }
    let mut end = 0usize;
    let offsets = fields.iter().map(|field| {
        let (size, alignment) = size_and_alignment(&field.ty);
        end = end.next_multiple_of(alignment) + size;
        end - size
    });
    (offsets.collect(), end)
}

fn facts(bindings: &Bindings) -> Vec<String> {
    let constants = bindings.constants.iter().filter(|constant| constant.export_name != VERSION);
    let mut facts = Vec::from_iter(
        constants.map(|each| format!("constant {} = {}", each.export_name, literal(&each.value))),
    );
    for item in &bindings.items {
        match item {
            ItemContainer::Enum(all) => facts.extend(all.variants.iter().map(|each| {
                format!(
                    "enum {}: {} = {}",
                    all.export_name,
                    each.export_name,
                    literal(each.discriminant.as_ref().unwrap())
                )
            })),
            ItemContainer::Struct(all) if !all.is_transparent => {
                let (name, (offsets, size)) = (&all.export_name, offsets(&all.fields));
                if all.fields[0].name == "struct_size" {
                    assert!(
                        size % 8 == 0,
                        "{name} ends with padding, where a later field would get an old program's garbage"
                    );
                } else {
                    facts.push(format!("struct {name}: {size} bytes"));
                }
                let fields = all.fields.iter().zip(offsets);
                facts.extend(
                    fields.map(|(each, at)| {
                        format!("struct {name}: {} {} at {at}", c_type(&each.ty), each.name)
                    }),
                );
            }
            ItemContainer::Typedef(alias) => {
                facts.push(format!("type {}: {}", alias.export_name, c_type(&alias.aliased)))
            }
            _ => {}
        }
    }
    // Fortran can name an argument.
    facts.extend(bindings.functions.iter().map(|function| {
        let args =
            function.args.iter().map(|arg| format!("{} {}", c_type(&arg.ty), arg.name.as_ref().unwrap()));
        format!("function {}({}): {}", function.path, Vec::from_iter(args).join(", "), c_type(&function.ret))
    }));
    facts
}

/// The `stored` list with what is new, or else those of its facts that no longer hold.
pub fn grow(stored: &str, bindings: &Bindings) -> Result<String, Vec<String>> {
    let now =
        literal(&bindings.constants.iter().find(|constant| constant.export_name == VERSION).unwrap().value);
    let mut since: HashMap<_, _> =
        stored.lines().map(|line| line.split_once(' ').unwrap()).map(|(at, fact)| (fact, at)).collect();
    let list = facts(bindings)
        .iter()
        .map(|fact| format!("{} {fact}\n", since.remove(&**fact).unwrap_or(&now)))
        .collect();
    if since.is_empty() { Ok(list) } else { Err(since.into_keys().map(String::from).collect()) }
}

pub fn version_script(list: &str) -> String {
    let mut versions = BTreeMap::<u32, String>::new();
    for (version, function) in list.lines().filter_map(|line| line.split_once(" function ")) {
        *versions.entry(version.parse().unwrap()).or_default() +=
            &format!("    {};\n", function.split('(').next().unwrap());
    }
    let nodes = versions.iter().map(|(version, names)| {
        let rest = if *version == 1 { "  local: *;\n" } else { "" };
        format!("GPULANE_{version} {{\n  global:\n{names}{rest}}};\n")
    });
    format!("/* tests/generated writes this from c-api.txt. */\n{}", nodes.collect::<String>())
}
