// Our own declarations of the simulated cuinfer, with an enum wherever the real header has one.
typedef struct cuinferContext *cuinferHandle_t;
enum Status : int;
enum Place : int;
enum Transpose : int;
enum Type : int;
enum Epilogue : int;

extern "C" Status cuinferCreate(cuinferHandle_t *);
extern "C" Status cuinferCustomGemm(cuinferHandle_t, struct Stream *, Place, Transpose, Transpose,
                                    int, int, int, const void *, const void *, Type, int, long long,
                                    const void *, Type, int, long long, const void *, void *, Type,
                                    int, long long, int, Type, Type, const void *, const void *,
                                    Epilogue);
