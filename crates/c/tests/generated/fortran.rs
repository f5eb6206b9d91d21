//! The header as a Fortran module.

use cbindgen::Bindings;
use cbindgen::ir::{Function, ItemContainer, Struct, Type};

use crate::interface::{c_type, literal, offsets};
use crate::wrap;

/// The pointer arguments that lead to many items. C does not tell them from those that lead to one.
const ARRAYS: &[&str] = &[
    "items",
    "local_blocks",
    "offsets",
    "recv_counts",
    "regions",
    "remote_blocks",
    "requests",
    "rkeys",
    "send_counts",
    "sizes",
];

const HEAD: &str = "\
! gpulane.h for Fortran 2018, on a 64-bit machine. That header has each call's meaning, and docs/c.md what differs here.
! Compile this file with your program, as no two compilers share a .mod file. crates/c/tests/generated writes it.
module gpulane
  use, intrinsic :: iso_c_binding
  implicit none

  integer(c_intptr_t), parameter :: GPULANE_NO_STREAM = -1
";

const TAIL: &str = "  end interface

contains

  ! The text in a field such as a GPU's name.
  function gpulane_string(field) result(text)
    character(kind=c_char), intent(in) :: field(*)
    character(:), allocatable :: text
    text = ''
    do while (field(len(text) + 1) /= c_null_char)
      text = text // field(len(text) + 1)
    end do
  end function

  ! The text of gpulane_last_error.
  function gpulane_error_message() result(text)
    character(:), allocatable :: text
    character(kind=c_char), pointer, contiguous :: chars(:)
    call c_f_pointer(gpulane_last_error(), chars, [huge(0)])
    text = gpulane_string(chars)
  end function
end module
";

struct Writer<'a>(&'a Bindings);

impl Writer<'_> {
    fn item(&self, ty: &Type) -> Option<&ItemContainer> {
        self.0.items.iter().find(|item| item.deref().export_name() == c_type(ty))
    }

    /// Its Fortran type, and its zero. A handle has a type of its own, so that the compiler tells them apart.
    fn value(&self, ty: &Type) -> (String, &'static str) {
        let plain = |name: &str, zero| (name.to_string(), zero);
        match (ty, self.item(ty), &*c_type(ty)) {
            (Type::Array(item, _), ..) => self.value(item),
            (Type::Ptr { ty, .. }, ..) if matches!(self.item(ty), Some(ItemContainer::OpaqueItem(_))) => {
                (format!("type({})", c_type(ty)), "")
            }
            (Type::Ptr { .. }, ..) => plain("type(c_ptr)", "c_null_ptr"),
            (_, Some(ItemContainer::Struct(all)), name) if !all.is_transparent => {
                (format!("type({name})"), "")
            }
            (_, Some(ItemContainer::Typedef(_)), _) => plain("type(c_funptr)", ""),
            (_, Some(ItemContainer::Enum(_)), _) | (.., "int") => plain("integer(c_int)", "0"),
            (.., "gpulane_stream_t") => plain("integer(c_intptr_t)", "0"),
            (.., "char") => plain("character(kind=c_char)", "c_null_char"),
            (.., "double") => plain("real(c_double)", "0"),
            (.., name) => (format!("integer(c_{})", name.trim_start_matches('u')), "0"),
        }
    }

    fn structure(&self, all: &Struct) -> String {
        let size = offsets(&all.fields).1.to_string();
        let fields = all.fields.iter().map(|field| {
            let (kind, zero) = self.value(&field.ty);
            let shape = if let Type::Array(_, len) = &field.ty {
                format!("({})", len.as_str())
            } else {
                String::new()
            };
            let start = if field.name == "struct_size" { &size } else { zero };
            // A constructor may leave out only what has a value of its own.
            let start = if start.is_empty() {
                format!("{}()", &kind["type(".len()..kind.len() - 1])
            } else {
                start.into()
            };
            format!("    {kind} :: {}{shape} = {start}\n", field.name)
        });
        format!("\n  type, bind(C) :: {}\n{}  end type\n", all.export_name, fields.collect::<String>())
    }

    fn argument(&self, name: &str, ty: &Type) -> String {
        match ty {
            Type::Ptr { ty: to, is_const, .. }
                if c_type(to) != "void" && !matches!(self.item(to), Some(ItemContainer::OpaqueItem(_))) =>
            {
                let (kind, intent) = (self.value(to).0, if *is_const { "in" } else { "inout" });
                if ARRAYS.contains(&name) || c_type(to) == "char" {
                    format!("{kind}, intent({intent}) :: {name}(*)")
                } else {
                    format!("{kind}, intent({intent}), optional :: {name}")
                }
            }
            _ => format!("{}, value :: {name}", self.value(ty).0),
        }
    }

    fn function(&self, function: &Function) -> String {
        let names = Vec::from_iter(function.args.iter().map(|arg| arg.name.as_deref().unwrap()));
        let head = format!("    function {}({}) bind(C)", function.path, names.join(", "));
        let args = names
            .iter()
            .zip(&function.args)
            .map(|(name, arg)| format!("      {}\n", self.argument(name, &arg.ty)));
        format!(
            "{}\n      import\n      {} :: {}\n{}    end function\n",
            wrap(&head, " &", 8),
            self.value(&function.ret).0,
            function.path,
            args.collect::<String>()
        )
    }
}

pub fn module(bindings: &Bindings) -> String {
    let (writer, mut text) = (Writer(bindings), HEAD.to_string());
    for constant in &bindings.constants {
        let kind = writer.value(&constant.ty).0;
        text += &format!("  {kind}, parameter :: {} = {}\n", constant.export_name, literal(&constant.value));
    }
    for item in &bindings.items {
        match item {
            ItemContainer::Enum(all) => {
                text += "\n";
                for each in &all.variants {
                    let value = literal(each.discriminant.as_ref().unwrap());
                    text += &format!("  integer(c_int), parameter :: {} = {value}\n", each.export_name);
                }
            }
            ItemContainer::OpaqueItem(handle) => {
                text += &format!(
                    "\n  type, bind(C) :: {}\n    type(c_ptr) :: ptr = c_null_ptr\n  end type\n",
                    handle.export_name
                )
            }
            ItemContainer::Struct(all) if !all.is_transparent => text += &writer.structure(all),
            _ => {}
        }
    }
    let functions = Vec::from_iter(bindings.functions.iter().map(|function| writer.function(function)));
    format!("{text}\n  interface\n{}{TAIL}", functions.join("\n"))
}
