//! Modules and their functions, and libraries, which are loaded as a module in each context that uses them.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_remote_protocol::image;
use gpulane_remote_protocol::kind::MODULE;
use gpulane_remote_protocol::wire::{MAX_IMAGE, Reader};
use hashbrown::HashMap;
use parking_lot::{Mutex, RwLock};

use crate::arguments::{self, Gone, Handle, On};
use crate::context::Context;
use crate::memory::variables;
use crate::{calls, client, handles, report};

/// A smaller module is sent without first asking whether the server has kept it.
const SMALLEST_KEPT: usize = 256 << 10;

type Table<T> = LazyLock<RwLock<HashMap<u64, Arc<T>>>>;
static MODULES: Table<Module> = LazyLock::new(RwLock::default);
static FUNCTIONS: Table<Function> = LazyLock::new(RwLock::default);
pub static LIBRARIES: Table<Library> = LazyLock::new(RwLock::default);
/// By a handle, or by the address of a stub that nvcc made. The second may also be a variable's.
pub static SYMBOLS: Table<Symbol> = LazyLock::new(RwLock::default);

pub struct Module {
    pub handle: u64,
    pub context: &'static Context,
    functions: Mutex<HashMap<Vec<u8>, u64>>,
    variables: Mutex<HashMap<Vec<u8>, [u64; 2]>>,
}

pub struct Function {
    pub handle: u64,
    pub module: Arc<Module>,
    pub name: std::ffi::CString,
    /// Each one's offset and size.
    pub parameters: Vec<[usize; 2]>,
    /// The attributes that the program has set.
    settings: Mutex<BTreeMap<u32, i32>>,
    digest: AtomicU64,
}

pub struct Library {
    pub handle: u64,
    image: Image,
    options: Vec<[u64; 2]>,
    /// By the id of their context.
    modules: Mutex<Vec<(u32, Arc<Module>)>>,
    /// Its entries in [`SYMBOLS`].
    pub symbols: Mutex<Vec<u64>>,
}

pub enum Image {
    Owned(Vec<u8>),
    /// In the program's own file. Most are never used, so even its length is not read before then.
    At(usize),
}

/// A kernel or a variable of a library.
pub struct Symbol {
    pub library: Arc<Library>,
    pub name: Cow<'static, CStr>,
    /// By the id of their context.
    functions: Mutex<Vec<(u32, Arc<Function>)>>,
}

/// The bytes of PTX text, a cubin, a fat binary or nvcc's wrapper of one.
///
/// # Safety
/// `start` is null or points to one, for as long as the result is used.
pub unsafe fn image_at<'a>(start: *const u8) -> Result<&'a [u8]> {
    ensure(!start.is_null(), Error::INVALID_VALUE)?;
    // SAFETY: the caller's promise. Each read stays within a text's terminator, or within what a header promises.
    unsafe {
        let read = |at: usize, len| Some(std::slice::from_raw_parts(start.add(at), len));
        let magic = std::slice::from_raw_parts(start, libc::strnlen(start.cast(), 4));
        if image::is_wrapper(magic) {
            return image_at(start.add(8).cast::<*const u8>().read_unaligned());
        }
        let len = (magic.len() == 4)
            .then(|| image::binary_len(read))
            .flatten()
            .unwrap_or_else(|| libc::strlen(start.cast()));
        if len > MAX_IMAGE {
            return Err(report::unsupported("a module of more than 1 GiB"));
        }
        Ok(std::slice::from_raw_parts(start, len))
    }
}

/// `logs` gets the compiler's information and its errors.
pub fn load(
    context: &'static Context,
    bytes: &[u8],
    options: &[[u64; 2]],
    logs: &mut [Vec<u8>; 2],
) -> Result<Arc<Module>> {
    ensure(!bytes.is_empty(), Error::INVALID_IMAGE)?;
    let handle = handles::fresh();
    let send =
        |digest, bytes| calls::load_module(On(context), handle, digest, bytemuck::cast_slice(options), bytes);
    let reply = match (bytes.len() >= SMALLEST_KEPT).then(|| image::digest(bytes)) {
        Some(digest) => send(digest, &[]).or_else(|_| send(digest, bytes)),
        None => send([0; 32], bytes),
    }?;
    let mut reply = Reader(&reply);
    let code: u32 = reply.take()?;
    *logs = [reply.bytes()?.into(), reply.bytes()?.into()];
    ensure(code == 0, Error(code))?;
    let module =
        Arc::new(Module { handle, context, functions: Mutex::default(), variables: Mutex::default() });
    handles::add(handle, MODULE, context);
    MODULES.write().insert(handle, module.clone());
    Ok(module)
}

pub fn find<T>(table: &Table<T>, handle: u64) -> Result<Arc<T>> {
    client::get()?;
    table.read().get(&handle).cloned().ok_or(Error::INVALID_HANDLE)
}

pub fn module(handle: u64) -> Result<Arc<Module>> {
    find(&MODULES, handle)
}

/// A kernel's function is that in `context`.
pub fn function(
    handle: arguments::Function,
    context: impl FnOnce() -> Result<&'static Context>,
) -> Result<Arc<Function>> {
    find(&FUNCTIONS, handle.0).or_else(|_| find(&SYMBOLS, handle.0)?.function(context()?))
}

pub fn forget(chosen: impl Fn(&Module) -> bool) {
    FUNCTIONS.write().retain(|_, function| !chosen(&function.module));
    MODULES.write().extract_if(|_, module| chosen(module)).for_each(|(handle, _)| variables::forget(handle));
}

impl Module {
    pub fn function(self: &Arc<Self>, name: &CStr) -> Result<Arc<Function>> {
        let mut functions = self.functions.lock();
        if let Some(&handle) = functions.get(name.to_bytes()) {
            return find(&FUNCTIONS, handle);
        }
        let handle = handles::fresh();
        let parameters = Reader(&calls::get_function(Handle(self.handle), handle, name.to_bytes())?).all()?;
        let (settings, digest) = Default::default();
        let function = Arc::new(Function {
            handle,
            module: self.clone(),
            name: name.into(),
            parameters,
            settings,
            digest,
        });
        FUNCTIONS.write().insert(handle, function.clone());
        functions.insert(name.to_bytes().into(), handle);
        Ok(function)
    }

    /// Its address and its size.
    pub fn variable(&self, name: &CStr) -> Result<[u64; 2]> {
        let mut known = self.variables.lock();
        if let Some(&variable) = known.get(name.to_bytes()) {
            return Ok(variable);
        }
        let [start, len]: [u64; 2] =
            Reader(&calls::get_global(Handle(self.handle), name.to_bytes())?).take()?;
        variables::add(self.handle, self.context, start, len as usize);
        known.insert(name.to_bytes().into(), [start, len]);
        Ok([start, len])
    }

    pub fn unload(&self) -> Result {
        forget(|module| module.handle == self.handle);
        calls::unload_module(Gone(self.handle)).map(drop)
    }
}

impl Function {
    /// What is remembered of calls on this function holds only while this stays the same.
    pub fn settings_digest(&self) -> u64 {
        self.digest.load(Relaxed)
    }

    /// `send` is skipped if the value is already set.
    pub fn set(&self, attribute: u32, value: i32, send: impl FnOnce() -> Result<Vec<u8>>) -> Result {
        let (mut settings, mut digest) = (self.settings.lock(), DefaultHasher::new());
        if settings.get(&attribute) != Some(&value) {
            send()?;
            settings.insert(attribute, value);
            settings.hash(&mut digest);
            self.digest.store(digest.finish(), Relaxed);
        }
        Ok(())
    }
}

/// The entry for a context, which `make` gives the first time.
fn in_context<T>(
    list: &Mutex<Vec<(u32, Arc<T>)>>,
    context: &Context,
    make: impl FnOnce() -> Result<Arc<T>>,
) -> Result<Arc<T>> {
    let (id, mut list) = (context.check()?, list.lock());
    match list.iter().find(|(owner, _)| *owner == id) {
        Some((_, known)) => Ok(known.clone()),
        None => make().inspect(|made| list.push((id, made.clone()))),
    }
}

impl Library {
    pub fn add(handle: u64, image: Image, options: Vec<[u64; 2]>) -> Arc<Self> {
        let library =
            Arc::new(Self { handle, image, options, modules: Mutex::default(), symbols: Mutex::default() });
        LIBRARIES.write().insert(handle, library.clone());
        library
    }

    /// Of two symbols with one handle, as templates give, the first stays.
    pub fn add_symbol(self: &Arc<Self>, handle: u64, name: Cow<'static, CStr>) {
        let symbol = Symbol { library: self.clone(), name, functions: Mutex::default() };
        if SYMBOLS.write().try_insert(handle, Arc::new(symbol)).is_ok() {
            self.symbols.lock().push(handle);
        }
    }

    pub fn module(&self, context: &'static Context) -> Result<Arc<Module>> {
        in_context(&self.modules, context, || {
            let (mut logs, bytes) = (
                Default::default(),
                match &self.image {
                    Image::Owned(bytes) => bytes,
                    // SAFETY: nvcc's code registered it, and unregisters it before its file is unmapped.
                    Image::At(start) => unsafe { image_at(*start as _) }?,
                },
            );
            load(context, bytes, &self.options, &mut logs)
        })
    }

    /// Unlists it, and gives the modules that were loaded from it.
    pub fn remove(&self) -> Vec<Arc<Module>> {
        LIBRARIES.write().remove(&self.handle);
        let (handles, mut symbols) = (std::mem::take(&mut *self.symbols.lock()), SYMBOLS.write());
        handles.iter().for_each(|handle| _ = symbols.remove(handle));
        drop(symbols);
        self.modules
            .lock()
            .drain(..)
            .filter(|(id, module)| module.context.id() == *id)
            .map(|(_, module)| module)
            .collect()
    }
}

impl Symbol {
    pub fn function(&self, context: &'static Context) -> Result<Arc<Function>> {
        in_context(&self.functions, context, || self.library.module(context)?.function(&self.name))
    }
}
