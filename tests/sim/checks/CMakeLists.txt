# The tests that run on the simulation, and the tests of the simulation itself.

unset(CMAKE_LIBRARY_OUTPUT_DIRECTORY)

# These programs hold stand-ins for the library's images, so that they need no GPU compiler.
add_library(sim_images OBJECT images.c ${PROJECT_BINARY_DIR}/tests/fake_driver/images.c)

function(anywarp_sim_program name source)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE anywarp_test_support ${ARGN})
    add_dependencies(${name} anywarp_sim)
    add_dependencies(anywarp_tests ${name})
endfunction()

# The simulation is always there, so a program that finds no GPU has failed, not skipped.
function(anywarp_sim_test name program lanes)
    set(environment ANYWARP_SDK=${sdk} ANYWARP_SIM_LANES=${lanes} ANYWARP_TEST_QUICK=1 ${ARGN})
    add_test(NAME ${name} COMMAND ${program})
    set_tests_properties(${name} PROPERTIES ENVIRONMENT "${environment}" TIMEOUT 900)
endfunction()

# anywarp_sim_suite(name budget): the budget is of each case, in millions of multiply-adds.
function(anywarp_sim_suite suite budget)
    anywarp_sim_program(sim_${suite}_test ${PROJECT_SOURCE_DIR}/tests/kernels/${suite}_test.c
                        sim_images)
    foreach(lanes IN LISTS widths)
        anywarp_sim_test(sim_${suite}_${lanes} sim_${suite}_test ${lanes}
                         ANYWARP_TEST_KERNEL=portable ANYWARP_TEST_BUDGET=${budget})
        set_tests_properties(sim_${suite}_${lanes} PROPERTIES LABELS simulated_kernels)
    endforeach()
endfunction()

anywarp_sim_suite(conformance 200)
anywarp_sim_suite(product 200)
anywarp_sim_suite(norm 200)
anywarp_sim_suite(hard_cases 300)
anywarp_sim_suite(product_hard_cases 300)
anywarp_sim_suite(hard_calls 40)

# Forcing the small tile would mostly repeat the library's own choice.
anywarp_sim_program(sim_invariance_test ${PROJECT_SOURCE_DIR}/tests/kernels/invariance_test.c
                    sim_images)
foreach(lanes IN LISTS widths)
    anywarp_sim_test(sim_invariance_${lanes} sim_invariance_test ${lanes}
                     ANYWARP_TEST_KERNEL=gpu_choice,portable_128x256,portable_simt)
    set_tests_properties(sim_invariance_${lanes} PROPERTIES LABELS simulated_kernels)
endforeach()

# The output as wide as a vocabulary is past any budget, so it runs on the quickest kernels.
foreach(suite hard_cases product_hard_cases)
    foreach(lanes IN LISTS widths)
        anywarp_sim_test(sim_${suite}_wide_${lanes} sim_${suite}_test ${lanes}
                         ANYWARP_TEST_KERNEL=portable_64x128,portable_columns
                         ANYWARP_TEST_ONLY=a_wide_output)
        set_tests_properties(sim_${suite}_wide_${lanes} PROPERTIES LABELS simulated_kernels)
    endforeach()
endforeach()

anywarp_sim_program(sim_stress_test ${PROJECT_SOURCE_DIR}/tests/ops/stress_test.c sim_images)
foreach(lanes IN LISTS widths)
    anywarp_sim_test(sim_stress_${lanes} sim_stress_test ${lanes} ANYWARP_TEST_KERNEL=gpu
                     ANYWARP_TEST_BUDGET=2 ANYWARP_STRESS_CALLS=200)
endforeach()

anywarp_sim_program(sim_norm_api_test ${PROJECT_SOURCE_DIR}/tests/ops/norm_api_test.c sim_images)
foreach(lanes IN LISTS widths)
    anywarp_sim_test(sim_norm_api_${lanes} sim_norm_api_test ${lanes} ANYWARP_TEST_KERNEL=gpu)
endforeach()

# For tests/python/project/test_sanitize_gpu.py.
anywarp_sim_program(sim_entries_test ${PROJECT_SOURCE_DIR}/tests/kernels/entries_test.c sim_images)

anywarp_sim_program(sim_decode_test decode_test.c sim_images)
anywarp_sim_test(sim_decode sim_decode_test 64)

anywarp_sim_program(sim_devices_test devices_test.c sim_images)
anywarp_sim_program(sim_executor_test executor_test.c sim_executor)
target_link_options(sim_executor_test PRIVATE LINKER:--no-as-needed)
add_test(NAME sim_executor COMMAND sim_executor_test)
foreach(lanes IN LISTS widths)
    anywarp_sim_test(sim_devices_${lanes} sim_devices_test ${lanes} ANYWARP_SIM_DEVICES=4)
    anywarp_sim_kernels(sim_faults_${lanes} ${lanes} SOURCES ${CMAKE_CURRENT_SOURCE_DIR}/faults.cu)
    target_link_libraries(sim_executor_test PRIVATE sim_faults_${lanes})
endforeach()

# Plants a fault in columns.cu, whose copy is loaded ahead of the driver's own. The products'
# conformance test must then end as `verdict` says.
function(anywarp_sim_plant fault lanes verdict from to)
    set(name sim_planted_${fault}_${lanes})
    anywarp_sim_kernels(${name} ${lanes} SOURCES ${portable}/columns/columns.cu
                        PLANT "${from}" "${to}")
    add_dependencies(anywarp_tests ${name})
    anywarp_sim_test(${name} sim_product_test ${lanes} LD_PRELOAD=$<TARGET_FILE:${name}>
                     ANYWARP_TEST_KERNEL=gemv_portable_columns ANYWARP_TEST_BUDGET=40)
    set_tests_properties(${name} PROPERTIES PASS_REGULAR_EXPRESSION
                                            "${verdict} gemv_portable_columns: ")
endfunction()

anywarp_sim_plant(narrow_warp 32 "passed " "mask < kLanes" "mask < 32")
anywarp_sim_plant(narrow_warp 64 WRONG "mask < kLanes" "mask < 32")
foreach(lanes IN LISTS widths)
    anywarp_sim_plant(no_barrier ${lanes} WRONG "__syncthreads()" "(void)0")
endforeach()

# For the tests of `anywarp selftest`, which must outlive them.
anywarp_sim_kernels(sim_planted_crash 64 SOURCES ${portable}/columns/columns.cu
                    PLANT "__syncthreads()" "__builtin_abort()")
anywarp_sim_kernels(sim_planted_hang 64 SOURCES ${portable}/columns/columns.cu
                    PLANT "__syncthreads()" "sim_hang()")
add_dependencies(anywarp_tests sim_planted_crash sim_planted_hang)

anywarp_sim_program(sim_cards_test cards_test.c sim_images sim_driver sim_cudart)
target_compile_options(sim_cards_test PRIVATE -fPIC) # or it reads a copy of the driver's variables
target_compile_definitions(sim_cards_test PRIVATE SIM_DRIVER="$<TARGET_FILE:sim_driver>"
                                                  SIM_LAUNCHER="$<TARGET_FILE:sim_launcher>")
anywarp_sim_test(sim_card_bi_v100 sim_cards_test 64 ANYWARP_SIM_DEVICES=2)
anywarp_sim_test(sim_card_v100 sim_cards_test 32 ANYWARP_SIM_DEVICES=2 ANYWARP_SIM_ARCH=70)

# A card's owner has the real SDK on the library path. Here its libraries are files that cannot load.
set(decoys ${CMAKE_CURRENT_BINARY_DIR}/decoys)
foreach(name libcuda.so.1 libcudart.so.10.2)
    file(WRITE ${decoys}/${name} "not the simulation's\n")
endforeach()
anywarp_sim_test(sim_beside_a_real_sdk sim_cards_test 64 ANYWARP_SIM_DEVICES=2
                 LD_LIBRARY_PATH=${decoys})

# Plays a card whose shared memory wraps around after this many words.
function(anywarp_sim_short_shared words expected)
    set(name sim_short_shared_${words})
    anywarp_sim_kernels(${name} 64 SOURCES ${portable}/probe/shared_check.cu
                        PLANT "words[i]" "words[i % ${words}]")
    add_dependencies(anywarp_tests ${name})
    anywarp_sim_test(${name} sim_conformance_test 64 LD_PRELOAD=$<TARGET_FILE:${name}> ANYWARP_LOG=1
                     ANYWARP_TEST_KERNEL=moe_portable_64x128 ANYWARP_TEST_BUDGET=2)
    set_tests_properties(${name} PROPERTIES PASS_REGULAR_EXPRESSION "${expected}")
endfunction()

anywarp_sim_short_shared(16384 "using 48 KiB of shared memory.*passed  moe_portable_64x128: ")
anywarp_sim_short_shared(8192 "a test of 48 KiB of shared memory gave a wrong result")

add_test(NAME sim_corex_build COMMAND ${here}/corex_sdk/build.sh ${PROJECT_SOURCE_DIR} ${sdk}
                                      ${CMAKE_CXX_COMPILER})
set_tests_properties(sim_corex_build PROPERTIES LABELS simulated_kernels TIMEOUT 900)

include(Defects.cmake)
include(Probe.cmake)
