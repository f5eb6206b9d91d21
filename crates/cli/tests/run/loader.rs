//! The preload library's `dlsym` must change nothing but the driver's functions.

use std::path::Path;
use std::process::Command;

use gpulane_testkit::{Test, scratch, skip};

use crate::fixtures::{WAYS, client, compile, gpulane_run, preloaded, stdout};

pub fn tests() -> Vec<Test> {
    vec![
        Test::simulated(
            "loader::a_program_without_cuda_is_left_alone",
            "h100-1",
            a_program_without_cuda_is_left_alone,
        ),
        Test::no_driver("loader::a_sanitized_program_still_starts", a_sanitized_program_still_starts),
        Test::no_driver("loader::rtld_next_starts_at_the_caller", rtld_next_starts_at_the_caller),
        Test::simulated(
            "loader::another_cuda_interposer_still_works",
            "pcie-4",
            another_cuda_interposer_still_works,
        ),
        Test::simulated("loader::two_copies_act_as_one", "pcie-4", two_copies_act_as_one),
        Test::simulated(
            "loader::opencl_is_renumbered_before_it_starts",
            "pcie-4",
            opencl_is_renumbered_before_it_starts,
        ),
    ]
}

const LIBRARY: &[&str] = &["-shared", "-fPIC", "-D_GNU_SOURCE"];

/// `LD_PRELOAD` with our library before `other`, and after it.
fn both_orders(other: &Path) -> [String; 2] {
    let ours = gpulane_simulate::preload_library().unwrap();
    [format!("{} {}", ours.display(), other.display()), format!("{} {}", other.display(), ours.display())]
}

fn a_program_without_cuda_is_left_alone() {
    let source = r#"
        #include <dlfcn.h>
        #include <stdio.h>
        #include <stdlib.h>
        int main(void) {
            void *handles[] = {RTLD_DEFAULT, RTLD_NEXT, dlopen(NULL, RTLD_NOW), dlopen("libc.so.6", RTLD_NOW)};
            const char *names[] = {"cuInit", "puts", "absent"};
            for (int i = 0; i < 12; i++) {
                void *found = dlsym(handles[i / 3], names[i % 3]);
                printf("%d%d ", found != NULL, dlerror() != NULL);
            }
            printf("%p %s %p\n", dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), getenv("GPULANE_DEVICES"),
                   getenv("CUDA_VISIBLE_DEVICES"));
        }"#;
    let program = compile("plain", source, &["-D_GNU_SOURCE"]);
    let variables =
        [("GPULANE_DEVICES", "nonsense"), ("GPULANE_PRELOAD_DEBUG", "1"), ("GPULANE_MANAGED", "1")];
    let without = Command::new(&program).envs(variables).output().unwrap();
    assert!(without.stdout.starts_with(b"01 10 01 "), "{without:?}");
    assert_eq!(preloaded(&program, &[]).envs(variables).output().unwrap(), without);
}

fn a_sanitized_program_still_starts() {
    let runtime = Command::new("cc").arg("-print-file-name=libasan.so").output();
    if !runtime.is_ok_and(|found| found.stdout.starts_with(b"/")) {
        skip("needs AddressSanitizer");
    }
    let program = compile("sanitized", "int main(void) { return 42; }", &["-fsanitize=address"]);
    if Command::new(&program).status().unwrap().code() != Some(42) {
        skip("AddressSanitizer does not work on this kernel");
    }
    assert_eq!(preloaded(&program, &[]).status().unwrap().code(), Some(42));
}

fn rtld_next_starts_at_the_caller() {
    let source = r#"
        #include <dlfcn.h>
        int puts(const char *text) {
            int (*next)(const char *) = dlsym(RTLD_NEXT, "puts");
            return next == puts ? -1 : next("wrapped") + next(text);
        }"#;
    let wrapper = compile("wrapper.so", source, LIBRARY);
    let program =
        compile("hello", "int puts(const char *); int main(void) { return puts(\"hello\") < 0; }", &[]);
    for preload in both_orders(&wrapper) {
        assert_eq!(stdout(Command::new(&program).env("LD_PRELOAD", preload)), "wrapped\nhello\n");
    }
}

fn another_cuda_interposer_still_works() {
    let client = client("linked");
    for handle in ["RTLD_NEXT", "dlopen(\"libcuda.so.1\", RTLD_NOW)"] {
        let source = format!(
            "#include <dlfcn.h>\n#include <stdio.h>
             int cuInit(unsigned flags) {{
                 puts(\"traced\");
                 return ((int (*)(unsigned))dlsym({handle}, \"cuInit\"))(flags);
             }}"
        );
        for preload in both_orders(&compile("tracer.so", &source, LIBRARY)) {
            let mut command = Command::new(&client);
            let output = stdout(
                command.args(["linked", "list"]).env("LD_PRELOAD", preload).env("GPULANE_DEVICES", "3"),
            );
            assert!(output.starts_with("traced\n") && output.lines().count() == 2, "{output}");
        }
    }
}

/// As when `gpulane run` adds its embedded library to the one that a site has installed.
fn two_copies_act_as_one() {
    let installed = scratch().join("installed.so");
    std::fs::copy(gpulane_simulate::preload_library().unwrap(), &installed).unwrap();
    for way in WAYS {
        let client = client(way);
        for task in ["list", "allocate"] {
            let flags = ["--devices", "2 1", "--show-numbers", "--managed", "--memory-limit", "16MiB"];
            let mut command = gpulane_run(&flags, &[&client, way, task]);
            let with_one = stdout(&mut command);
            assert_eq!(stdout(command.env("LD_PRELOAD", &installed)), with_one, "{way}");
        }
    }
}

/// The vendor library here is a stand-in: it shows when the variable is set, not that NVIDIA's reads it.
fn opencl_is_renumbered_before_it_starts() {
    let source = "char *getenv(const char *);
                  char *clGetExtensionFunctionAddress(void) { return getenv(\"CUDA_VISIBLE_DEVICES\"); }";
    let vendor = compile("vendor.so", source, &[LIBRARY, &["-Wl,-soname,libnvidia-opencl.so.1"]].concat());
    let source = r#"
        #include <dlfcn.h>
        #include <stdio.h>
        int main(int count, char **words) {
            char *(*first_call)(void) = dlsym(dlopen(words[1], RTLD_NOW), "clGetExtensionFunctionAddress");
            return puts(first_call()) < 0;
        }"#;
    let mut loader = preloaded(compile("icd", source, &[]), &[vendor.to_str().unwrap()]);
    assert_eq!(stdout(loader.env("GPULANE_DEVICES", "2")), "2\n");
}
